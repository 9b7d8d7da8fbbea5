"""Train a small transformer on Python's reference manual, with torch's AdamW and with ours."""

from .batches import Collator, open_device
from .language import TinyLM, Windows, reference_manual
from .side_by_side import compare, parser

if __name__ == "__main__":
    arguments = parser(__doc__, steps=600, lr=2e-3)
    arguments.set_defaults(moment_dtype=["fp16", "int8", "int4"], grad_dtype="int8")
    args = arguments.parse_args()
    compare(TinyLM, Windows(reference_manual().encode(), Collator(open_device(args.device))), args)

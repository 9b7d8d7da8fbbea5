"""Train a small transformer on Python's reference manual, with torch's AdamW and with ours."""

from .batches import Collator, open_device
from .language import TinyLM, Windows, reference_manual
from .side_by_side import compare, parser

if __name__ == "__main__":
    args = parser(__doc__, steps=1000, lr=2e-3).parse_args()
    compare(TinyLM, Windows(reference_manual().encode(), Collator(open_device(args.device))), args)

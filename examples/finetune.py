"""Fine-tune a Hugging Face language model on your text, with torch's AdamW and with ours."""

import sys
from pathlib import Path

if not __package__:  # Run as a file, not with `python -m`.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from examples.batches import Collator, open_device
from examples.language import Windows
from examples.side_by_side import compare, parser


def main() -> None:
    arguments = parser(__doc__, steps=60, lr=5e-5)
    arguments.add_argument("text", type=Path, help="a text file")
    arguments.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    arguments.add_argument("--batch-size", type=int, default=2)
    args = arguments.parse_args()
    device = open_device(args.device)

    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
        windows = Windows(tokens, Collator(device), args.batch_size)
    except (OSError, ValueError) as error:
        arguments.error(f"cannot train {args.model!r} on {str(args.text)!r}: {error}")
    compare(lambda: AutoModelForCausalLM.from_pretrained(args.model).train(), windows, args)


if __name__ == "__main__":
    main()

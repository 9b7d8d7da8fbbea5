"""Wrote this folder with bitsandbytes 0.50.2, as `python -m tests.data.bitsandbytes.make`."""

from pathlib import Path

import torch

from tests.peers.bitsandbytes_runs import OTHERS, other, record

if __name__ == "__main__":
    folder = Path(__file__).parent
    for name in ("AdamW8bit", "Lion8bit", "AdEMAMix8bit"):
        torch.save(record(name), folder / f"{name}.pt")
    torch.save(record("PagedAdam32bit", shapes=[(4, 6), (5,)]), folder / "PagedAdam32bit.pt")
    torch.save({name: other(name) for name in OTHERS}, folder / "others.pt")

"""Batches that are built on the device that trains on them."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

DEVICES = ("cpu", "cuda", "xla")
IGNORED_LABEL = -100


def open_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda: torch sees no GPU.")
    if name == "xla":
        try:
            return importlib.import_module("torch_xla").device()
        except ImportError as error:
            raise SystemExit(f"--device xla needs torch_xla, the `xla` extra: {error}") from None
    return torch.device(name)


def wait_for(device: torch.device) -> None:
    """Run all that was queued. On XLA this is also what ends a graph."""
    if device.type == "xla":
        importlib.import_module("torch_xla").sync()
        importlib.import_module("torch_xla.core.xla_model").wait_device_ops()
    elif device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass
class Collator:
    """Turns examples, dicts of numbers and lists of numbers, into a dict of tensors on `device`.

    Integers become int64 and floats float32. Lists are padded on the right, labels with -100, and
    `input_ids` gets an `attention_mask`.
    """

    device: torch.device | str
    pad_id: int = 0

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        columns = {key: [_plain(example[key]) for example in examples] for key in examples[0]}
        if "input_ids" in columns:
            columns.setdefault("attention_mask", [[1] * len(row) for row in columns["input_ids"]])
        return {key: self._tensor(key, rows) for key, rows in columns.items()}

    def _tensor(self, key: str, rows: list[Any]) -> torch.Tensor:
        numbers = rows
        if isinstance(rows[0], Sequence):
            numbers = [number for row in rows for number in row]
            pad = {"input_ids": self.pad_id, "labels": IGNORED_LABEL}.get(key, 0)
            width = max(map(len, rows))
            rows = [[*row, *[pad] * (width - len(row))] for row in rows]
        integers = all(isinstance(number, Integral) for number in numbers)
        return torch.tensor(
            rows, dtype=torch.int64 if integers else torch.float32, device=self.device
        )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value

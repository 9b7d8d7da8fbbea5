"""A history's file: JSON Lines, one line a sample.

A line has "step" and the lists "scale", "absmax" and "nonfinite". What the lists are of is in
"moments", which a line has only if it differs from the line before, or if writing starts anew.
Where they were recorded, it also has the list "grad_norm", and "readings" of [step, joint norm,
loss]. In these two, null is a value that was not recorded and "inf" is inf or NaN.
"""

import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..checkpoint.atomic import PathLike
from .peaks import Key, Sample
from .signals import Reading

_START = b'{"step":'
_FIELDS = ("scale", "absmax", "nonfinite")


def _is_ours(line: bytes) -> bool:
    """Whether a line starts as ours do, however early it was cut."""
    return _START.startswith(line[: len(_START)].rstrip(b"\n"))


class Writer:
    def __init__(self, path: PathLike) -> None:
        self._path = Path(path).resolve()
        self._keys: list[Key] | None = None
        self._failing = False
        with open(self._path, "a+b") as stream:
            stream.seek(0)
            first = stream.readline(2**16)
        if not _is_ours(first) or (first.endswith(b"}\n") and b'"moments":' not in first):
            raise ValueError(f"{os.fspath(path)!r} exists and is not a history. Name another file.")

    def append(self, step: int, sample: Sample) -> None:
        """Hand a line to the operating system, which has it even if this process dies."""
        try:
            with open(self._path, "a+b", buffering=0) as stream:
                size, gap = stream.tell(), b""
                if size and self._keys is None:  # The last writer may have died in mid-line.
                    stream.seek(-1, os.SEEK_END)
                    gap = b"" if stream.read(1) == b"\n" else b"\n"
                named = not size or sample.keys != self._keys
                self._keys = None
                data = memoryview(gap + _line(step, sample, named))
                while data:
                    data = data[stream.write(data) :]
            self._keys, self._failing = sample.keys, False
        except OSError as error:
            # A full disk should cost the log, not the run.
            if not self._failing:
                warnings.warn(f"History cannot write {str(self._path)!r}: {error}", stacklevel=2)
            self._keys, self._failing = None, True


def _strict(numbers: Iterable[float]) -> list[object]:
    """JSON has no inf and no NaN."""
    return [None if math.isnan(each) else "inf" if math.isinf(each) else each for each in numbers]


def _line(step: int, sample: Sample, named: bool) -> bytes:
    record: dict[str, object] = {"step": step}
    record |= {"moments": sample.keys} if named else {}
    record |= {field: getattr(sample, field).tolist() for field in _FIELDS}
    if sample.readings:
        record["grad_norm"] = _strict(sample.grad_norm.tolist())
        record["readings"] = list(map(_strict, sample.readings))
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def read(path: PathLike) -> Iterator[tuple[int, Sample]]:
    """The samples of a file. A cut line is skipped if it is the last, or writing began anew."""

    def damaged(number: int) -> ValueError:
        return ValueError(f"Line {number} of {os.fspath(path)!r} is damaged, or not a history's.")

    keys: list[Key] | None = None
    cut = None
    with open(path, "rb") as stream:
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                # After a power cut, a file can end in zeros.
                if not _is_ours(line.rstrip(b"\0\n")):
                    raise damaged(number) from None
                keys, cut = None, cut or number
                continue
            try:
                if "moments" in record:
                    keys = [(str(param), str(moment)) for param, moment in record["moments"]]
                    cut = None
                if keys is None:
                    raise ValueError
                scale, absmax, nonfinite = (
                    np.array(record[field], kind).reshape(len(keys))
                    for field, kind in zip(_FIELDS, ("f8", "f8", "i8"), strict=True)
                )
                step = int(record["step"])
                norms = np.array(record.get("grad_norm", [None] * len(keys)), "f8")
                rows = np.array(record.get("readings", []), "f8").reshape(-1, 3).tolist()
                readings = [Reading(int(number), *values) for number, *values in rows]
                sample = Sample(keys, scale, absmax, nonfinite, norms.reshape(len(keys)), readings)
            except (KeyError, TypeError, ValueError, OverflowError):
                raise damaged(cut or number) from None
            yield step, sample

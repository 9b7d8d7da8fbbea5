"""A history's file: JSON Lines, one line a sample.

A line has "step" and the lists "scale", "absmax" and "nonfinite". What the lists are of is in
"moments", which a line has only if it differs from the line before, or if writing starts anew.
Where they were recorded, it also has the list "grad_norm", and "readings" of [step, joint norm,
loss]. In these two, null is a value that was not recorded and "inf" is inf or NaN.
"""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...files import PathLike
from .peaks import Key, Sample
from .signals import Reading

_STARTS = ('{"step":0,"moments":', '{"step":0,"scale":')
"""How our lines start, with 0 for the step. The first is for a line that names its moments."""
_FIELDS = ("scale", "absmax", "nonfinite")


def _is_cut(line: str, must_name_moments: bool) -> bool:
    """Whether a line that is not JSON is the beginning of one of ours."""
    text = re.sub(r"\d+", "0", line.rstrip("\0\n"), count=1)  # A power cut can leave zeros.
    starts = _STARTS[:1] if must_name_moments else _STARTS
    has_end = re.search(r"\]\}[^\"]*$", text)
    return not has_end and any(start.startswith(text[: len(start)]) for start in starts)


class Writer:
    def __init__(self, path: PathLike) -> None:
        self._path = Path(path).resolve()
        self._keys: list[Key] | None = None
        self._failing = False
        open(self._path, "ab").close()
        try:
            next(read(path), None)
        except ValueError:
            raise ValueError(
                f"{os.fspath(path)!r} exists and is not a history. Name another file."
            ) from None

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
    with open(path, encoding="utf-8-sig", errors="replace") as stream:
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if not _is_cut(line, must_name_moments=keys is None):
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

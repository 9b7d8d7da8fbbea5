"""Files from `torch.save`, read through `pickles`. Tensors are views of the file's bytes."""

import io
import mmap
import struct
import sys
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...files import PathLike
from . import pickles, torchao

_ZIP_MAGIC = b"PK\x03\x04"

DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}

_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}
_ADVICE = "If you trust the file, load it with weights_only=False and pass the state dict."


class _Storage(NamedTuple):
    read: Callable[[], Tensor]
    """Returns the bytes. They may be shared by many tensors, so they count only through those."""
    dtype: torch.dtype


def _view(
    storage: _Storage, offset: int, size: Any, stride: Any, dtype: torch.dtype, flags: object
) -> Tensor:
    if flags:
        raise ValueError(f"A tensor has the lazy flags {flags}.")
    data = storage.read()
    return data.view(dtype).as_strided(size, stride, offset) if len(data) else _empty(size, dtype)


def _empty(size: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").view(size)


def _tensor_v2(*args: Any) -> Tensor:
    storage, offset, size, stride, _requires_grad, _hooks, *flags = args
    return _view(storage, offset, size, stride, storage.dtype, flags and flags[0])


def _tensor_v3(*args: Any) -> Tensor:
    storage, offset, size, stride, _requires_grad, _hooks, dtype, *flags = args
    return _view(storage, offset, size, stride, dtype, flags and flags[0])


def _sparse_tensor(_layout: str, parts: tuple[Any, ...]) -> Tensor:
    indices, values, size, *_ = parts
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=True)


def _tensor_with_attributes(rebuild: Any, cls: Any, args: Any, attributes: Any) -> Any:
    return rebuild(*args) if cls == "Tensor" else cls.of(args, attributes)


def _first(value: Any, *_: object) -> Any:
    return value


_ALLOWED = {
    **pickles.NUMPY,
    **DTYPES,
    **_STORAGE_DTYPES,
    **dict.fromkeys(torchao.CLASSES, torchao.Quantized),
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.complex": complex,
    "builtins.set": pickles.only(list, set),
    "torch.Size": pickles.only(tuple, torch.Size),
    "torch.Tensor": "Tensor",
    "torch.device": torch.device,
    "torch.serialization._get_layout": _first,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_wrapper_subclass": None,  # `_tensor_with_attributes` never calls it.
}


def is_torch_file(path: PathLike) -> bool:
    """Whether a file begins as one from `torch.save` does, and not as a safetensors file."""
    with open(path, "rb") as stream:
        start = stream.read(9)
    # The ninth byte of a safetensors file opens its header, whatever the eight before it are.
    return start.startswith((_ZIP_MAGIC, b"\x80")) and not start.endswith(b"{")


class TorchFile:
    """`contents` has the file's structure, and `build` makes real values of a part of it."""

    def __init__(self, source: Path | bytes, name: str) -> None:
        self._name = name
        self._stream: Any
        if isinstance(source, Path):
            with open(source, "rb") as file:
                self._stream = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._bytes = memoryview(self._stream)
        else:
            self._stream, self._bytes = io.BytesIO(source), memoryview(bytearray(source))
        self._storages: dict[str, memoryview] = {}
        with self._reporting_damage():
            read = self._read_zip if self._bytes[:4] == _ZIP_MAGIC else self._read_legacy
            self._pickle = read()
        self.contents = self._pickle.contents

    def _reporting_damage(self) -> AbstractContextManager[None]:
        problem = f"{self._name!r} is cut short, damaged or not from torch.save"
        return pickles.reporting_damage(problem)

    def _parse(self, stream: Any) -> pickles.Pickle:
        return pickles.parse(stream, self._name, len(self._bytes))

    def _read_zip(self) -> pickles.Pickle:
        records = {}
        for info in zipfile.ZipFile(self._stream).infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                raise CheckpointError(
                    f"{self._name!r} is compressed, as torch.save never does. Load it with "
                    "torch.load, and pass the state dict."
                )
            # A record follows a header of 30 bytes, which ends with the lengths of two more fields.
            lengths = struct.unpack_from("<HH", self._bytes, info.header_offset + 26)
            start = info.header_offset + 30 + sum(lengths)
            records[info.filename.partition("/")[2]] = self._bytes[start : start + info.file_size]
        if records.get("byteorder", b"little") != sys.byteorder.encode():
            raise CheckpointError(f"{self._name!r} was saved on a machine of another byte order.")
        self._storages = {key.removeprefix("data/"): data for key, data in records.items()}
        return self._parse(io.BytesIO(records["data.pkl"]))

    def _read_legacy(self) -> pickles.Pickle:
        """Five pickles, and then each storage as its number of elements and its bytes."""
        _magic, _version, _system, pickle, keys = (self._parse(self._stream) for _ in range(5))
        dtypes = {
            key: _STORAGE_DTYPES[storage_class.name]
            for kind, storage_class, key in (each[:3] for each in pickle.persistent_ids)
            if kind == "storage" and isinstance(key, str)
        }
        end = self._stream.tell()
        for key in keys.build(keys.contents, {}):
            (numel,) = struct.unpack_from("<Q", self._bytes, end)
            start, end = end + 8, end + 8 + numel * dtypes[key].itemsize
            self._storages[key] = self._bytes[start:end]
        return pickle

    def build(self, part: Any) -> Any:
        @cache
        def bytes_of(key: str) -> Tensor:
            if not len(data := self._storages[key]):
                return torch.empty(0, dtype=torch.uint8, device="cpu")
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            return tensor.clone() if tensor.data_ptr() % 16 else tensor  # Kernels need alignment.

        def storage(persistent_id: tuple[Any, ...]) -> _Storage:
            _kind, dtype, key, *_ = persistent_id
            return _Storage(lambda: bytes_of(key), dtype)

        with self._reporting_damage():
            return self._pickle.build(part, {**_ALLOWED, pickles.PERSISTENT_ID: storage}, _ADVICE)

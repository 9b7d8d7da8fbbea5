"""The processor that kernels are compiled for."""

import os
import platform
from enum import Enum, auto
from typing import NamedTuple

from llvmlite import binding


class Halves(Enum):
    """How a processor converts to and from fp16."""

    SOFTWARE = auto()
    NATIVE = auto()
    F16C = auto()
    """Natively, and in any rounding mode."""


class Prefetch(NamedTuple):
    level: int
    """Of the cache that it fills."""
    ahead: int
    """In elements."""


class Processor(NamedTuple):
    name: str
    features: str
    halves: Halves
    width: int
    """The lanes of a vector. No result depends on it."""

    @property
    def prefetch(self) -> Prefetch:
        """AMD's Zen is a sixth faster with the second cache, which has more misses under way at
        once. Intel's Skylake is 7% faster with the first.
        """
        return Prefetch(2, 1024) if self.name.startswith("znver") else Prefetch(1, 512)


def host() -> Processor:
    """This processor, or the one that numba's variables describe."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", features)
    present = set(features.split(","))
    if platform.machine().lower() in ("aarch64", "arm64"):
        return Processor(name, features, Halves.NATIVE, 8)
    if not {"+f16c", "+avx"} <= present:
        return Processor(name, features, Halves.SOFTWARE, 8)
    wide = {"+avx512f", "+avx512bw", "+avx512vl"} <= present
    return Processor(name, features, Halves.F16C, 16 if wide else 8)

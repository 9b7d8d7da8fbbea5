"""A codec that keeps Adam's two moments in one tensor, written against `formats` alone.

Run as a program, it adds the codec to the registry and uses it through the public interface.
"""

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from lowprec_optim.formats import block8, registry
from lowprec_optim.formats.base import Extent, Format, Spec
from lowprec_optim.formats.bits import shift_right

KEY = "both_codes"


class _Shared(Format):
    """One of the 8-bit formats, with its codes in one byte of an int16."""

    name, blocked, file_version, key = "shared", True, 3, KEY

    @cached_property
    def tensors(self):
        numbers = {k: s for k, s in self.inner.tensors.items() if s.extent is Extent.BLOCK}
        return {KEY: Spec(torch.int16), **numbers}

    def nbytes(self, shape):
        return self.inner.nbytes(shape)

    def narrows(self, saved):
        return False

    @property
    def range(self):
        return self.inner.range

    def block_bounds(self, tensors, extremes):
        return self.inner.block_bounds(unpacked(tensors), extremes)

    def read(self, tensors):
        return self.inner.read(unpacked(tensors))

    def encode(self, value, tensors, ops):
        results = self.inner.encode(value, unpacked(tensors), ops)
        codes = results.pop(self.inner.key).to(torch.int32)
        if self.needs:
            codes = codes * 256 | (tensors[KEY].to(torch.int32) & 255)
        return {KEY: codes.to(torch.int16), **results}


def unpacked(tensors):
    if KEY not in tensors:
        return tensors
    both = tensors[KEY].to(torch.int32)
    return {**tensors, "moment2_root": both & 255, "moment1": shift_right(both, 8)}


@dataclass(frozen=True, kw_only=True)
class Shared(_Shared):
    inner: Format

    @property
    def needs(self):
        return tuple(map(shared, self.inner.needs))


def shared(inner):
    return Shared(inner.buffer, torch.int16, inner.root, inner=inner)


def format_of(buffer, in_blocks):
    own = block8.format_of(buffer, in_blocks)
    paired = any(each.divided_by in in_blocks for each in in_blocks)
    return shared(own) if paired else own


def main(folder):
    import lowprec_optim as lp
    from lowprec_optim import cli

    from ..helpers import Target, assert_same, moments, params_of, randn, stored, train

    def build(moment_dtype, backend="numba"):
        shapes = [(40, 130), (5,)]
        return Target(backend, "cpu").build(lp.AdamW, randn(shapes), moment_dtype=moment_dtype)

    def assert_like_int8(opt, int8):
        """The codes are int8's, so every result has to be."""
        assert_same(opt, int8, ["weights"])
        torch.testing.assert_close(moments(opt), moments(int8), rtol=0, atol=0)

    registry.MOMENT_DTYPES["shared"] = registry.MomentDtype((), torch.float16, format_of, 3)
    for backend in ("torch", "numba"):
        runs = opt, int8 = [train(build(name, backend), 3) for name in ("shared", "int8")]
        assert_like_int8(*runs)
    state = opt.state[params_of(opt)[0]]
    assert [key for key, tensor in stored(state).items() if tensor.shape == (40, 130)] == [KEY]

    histories = [lp.History(each) for each in runs]
    for each in runs:
        p = params_of(each)[0]
        each.state[p]["exp_avg"][:9] = 0
        train(each, 1).state[p]["exp_avg_sq"].mul_(2)
        train(each, 1).load_state_dict(each.state_dict() | {"param_0_moment1_0.SCALE_VALUE": 4.0})
        train(each, 1)
    assert_like_int8(*runs)
    assert histories[0].scalars() == histories[1].scalars()
    assert lp.inspect(opt).bytes == lp.inspect(int8).bytes

    lp.save(opt, folder / "saved")
    lp.load(loaded := build("shared"), folder / "saved")
    assert_same(loaded, opt, ["state"])
    lp.convert(folder / "saved", folder / "wide", "fp32")
    for name, each in zip(("shared", "int8"), runs, strict=True):
        assert cli.main(["convert", str(folder / "wide"), str(folder / name), "--to", name]) == 0
        lp.load(each, folder / name)
    assert_like_int8(*(train(each, 1) for each in runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The `triton` backend on CPU tensors, with its kernels compiled for a card and then simulated."""

from functools import cache

import triton

from lowprec_optim.backends import table
from lowprec_optim.backends.gpu import kernel, launch, self_test
from lowprec_optim.formats.base import Extent
from lowprec_optim.formats.blocks import BLOCK

from . import machine


@cache
def compiled(program, name, vendor, architecture):
    nvidia, warp_size = vendor == "cuda", 32 if vendor == "cuda" else 64
    source = triton.compiler.ASTSource(launch.kernels(program, nvidia)[name], kernel.ARGUMENTS)
    target = triton.backends.compiler.GPUTarget(vendor, architecture, warp_size)
    return triton.compile(source, target, launch.options(program, name, nvidia, warp_size))


def _tensor_ranges(jobs):
    """Where each tensor of a table's jobs starts and stops in memory."""
    for numbers in jobs.rows.tolist():
        row = dict(zip(jobs.columns, numbers, strict=True))
        counts = {Extent.ELEMENT: row[table.NUMEL], Extent.BLOCK: row[table.SIZE] // BLOCK}
        for key, (dtype, extent) in jobs.program.tensors.items():
            yield row[key], row[key] + counts.get(extent, 1) * dtype.itemsize


class Card:
    """`edit` can change each kernel's PTX. `left_out` has the last launch's `unusual`."""

    def __init__(self, architecture, edit=lambda ptx: ptx):
        card, self.left_out, self.programs = self, [], []

        class Launch(launch.TritonLaunch):
            def _launch(self, name, first, stop):
                built = compiled(self.table.program, name, "cuda", architecture)
                own = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in self._arguments]
                arguments = [*(start for start, _ in own), first, 0, 0]
                ranges, shared = [*own, *_tensor_ranges(self.table)], built.metadata.shared
                machine.run(edit(built.asm["ptx"]), stop - first, arguments, ranges, shared)
                card.left_out = self._arguments[list(kernel.ARGUMENTS).index("unusual")].tolist()
                return []

        self._launch = Launch

    def prepare(self, program, device):
        """Stands in for `launch.prepare`, and like it runs the self-test."""
        if program not in self.programs:
            self_test.compare(self._launch, program, device)
            self.programs.append(program)
        return self._launch

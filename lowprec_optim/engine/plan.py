"""Sorting the rows of a step into batches, and the batches into tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..backends.driver import BatchKey, Launches
from ..backends.table import SETTING, Table
from ..tensors import shards
from .bundling import bundles
from .rows import Row


class Batch(NamedTuple):
    """Parameters that step together, by their indices in the step."""

    indices: list[int]
    process_groups: tuple[Any, ...]
    """The groups across which the parameters share their scales."""
    launches: Launches | None = None
    """A fused kernel with the parameters' rows. Without one, the parameters are a `Bundle`."""
    settings: Sequence[int] = ()
    """For each setting of the kernel's table, its index among the settings of the step."""


class Plan:
    """A plan holds no tensor. It serves again while the same rows step with the same kernels."""

    def __init__(
        self,
        signature: object,
        params: Sequence[Tensor],
        rows: Sequence[Row],
        setting_of: Sequence[int],
        batch_keys: Sequence[BatchKey | None],
    ) -> None:
        """`setting_of` has an index into `batch_keys` for each row."""
        self.signature = signature
        """The rows, settings and kernels that the plan was made for."""
        self.batches: list[Batch] = []
        """In an order that all ranks share, since they exchange their peaks in it."""
        alike: dict[BatchKey | None, list[int]] = {}
        lists = [alike.setdefault(key, []) for key in batch_keys]
        for index, setting in enumerate(setting_of):
            lists[setting].append(index)
        self._add_bundles(alike.pop(None, []), params, rows)
        for key, indices in alike.items():
            assert key
            fused = [i for i in indices if rows[i].cells] if key.backend.fused else []
            if len(fused) < len(indices):
                # Another rank may fuse other shards, and all have to order their peaks alike.
                fused = [] if key.process_groups else fused
                rest = {
                    i: (params[i], rows[i].kind.algorithm) for i in sorted({*indices} - {*fused})
                }
                together = ([i] for i in rest) if key.process_groups else bundles(rest)
                self.batches += (Batch(each, key.process_groups) for each in together)
            if fused:
                self._add_fused(key, fused, rows, setting_of)
        self.tasks = self._tasks(params)
        """Each lists the numbers of the batches that step all together, or not at all."""
        self.is_sharded = any(row.is_sharded for row in rows)

    def _add_bundles(
        self, indices: list[int], params: Sequence[Tensor], rows: Sequence[Row]
    ) -> None:
        staged = {i: (params[i], rows[i].kind.algorithm) for i in indices}
        sparse = [i for i, (_, algorithm) in staged.items() if not algorithm.whole]
        self.batches += (Batch([i], ()) for i in sparse if staged.pop(i))
        for bundle in bundles(staged):
            rescaled = any(rows[i].kind.layout.rescaled for i in bundle)
            groups = shards.process_groups(params[bundle[0]]) if rescaled else ()
            self.batches.append(Batch(bundle, groups))

    def _add_fused(
        self, key: BatchKey, indices: list[int], rows: Sequence[Row], setting_of: Sequence[int]
    ) -> None:
        table = Table(key.program, key.device, [rows[i].cells or b"" for i in indices])
        used: dict[int, int] = {}
        table.bind({SETTING: [used.setdefault(setting_of[i], len(used)) for i in indices]}, [])
        launches = Launches.of_table(key, table)
        self.batches.append(Batch(indices, key.process_groups, launches, list(used)))

    def _tasks(self, params: Sequence[Tensor]) -> list[list[int]]:
        """Bundles need temporaries, so they go first, and the largest of them first. Running out of
        memory then happens before anything has changed. The fused batches are one last task.
        """
        fused = [number for number, batch in enumerate(self.batches) if batch.launches]
        others = [number for number, batch in enumerate(self.batches) if not batch.launches]
        others.sort(key=lambda number: -params[self.batches[number].indices[0]].numel())
        return [[number] for number in others] + [fused] * bool(fused)

"""Noticing that a weight is written between its step in backward and `optimizer.step()`.

A loop such as SAM's puts saved weights back there, which would undo the step.
"""

from functools import partial

import torch
from torch import Tensor

from ..tensors import memory, pieces, shards
from ..tensors.complex_views import as_real
from ..torch_private import after_backward, current_backward, version_of

_SAMPLE = 64


def _sample(param: Tensor) -> Tensor:
    """The bits of a few elements, which show a write through `.data` that no version counts."""
    (shard,) = pieces.in_memory_order([as_real(shards.local(param).detach())])
    elements = shard.reshape(-1)[:: shard.numel() // _SAMPLE | 1]
    return elements.view(memory.INTEGERS[shard.element_size()])


class SteppedWeights:
    def __init__(self) -> None:
        self._versions: dict[Tensor, int] = {}
        self._samples: dict[torch.device, dict[Tensor, Tensor]] = {}

    def add(self, param: Tensor) -> None:
        if memory.has_address(shard := shards.local(param)):
            self._samples.setdefault(shard.device, {})[param] = _sample(param).clone()
        if current_backward() != -1:
            # Views of one tensor share a version, which the steps of the others still raise.
            after_backward(partial(self._note_version, param))

    def _note_version(self, param: Tensor) -> None:
        self._versions[param] = version_of(param)

    def first_changed(self) -> Tensor | None:
        """Unless a weight has changed, this waits for each device only once."""
        for param, version in self._versions.items():
            if version_of(param) != version:
                return param
        for samples in self._samples.values():
            now = {param: _sample(param) for param in samples}
            if not torch.equal(torch.cat([*now.values()]), torch.cat([*samples.values()])):
                return next(p for p, sample in samples.items() if not torch.equal(now[p], sample))
        return None

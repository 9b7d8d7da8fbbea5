"""Moving the state of Adam and AdamW between Paddle and here."""

import difflib
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..files import PathLike
from ..formats import dither, weights
from ..formats.base import HALVES, compute_dtype
from ..formats.options import Options
from ..rules import adam
from ..rules.base import Group
from ..state import checks, names
from ..state.entry import Entry, Source
from ..state.keys import flat_key
from ..state.store import Store, store_of
from ..tensors import shards
from ..transaction import Write
from . import loading, saving
from .contents import Checkpoint
from .foreign import paddle_files, paddle_state, paddle_steps
from .foreign.paddle_names import paddle_names
from .foreign.paddle_state import MASTER_SUFFIX, MASTERS, POWERS, Accumulators
from .foreign.paddle_steps import Powers


class _PaddleParam(NamedTuple):
    """One of the optimizer's parameters, and how Paddle holds it."""

    param: Tensor
    group: Group
    name: str
    transposed: bool
    shape: tuple[int, ...]

    @property
    def moments(self) -> list[str]:
        return [buffer.name for buffer in adam.ALGORITHM.buffers_of(self.group, 0)]

    def from_paddle(self, source: Source) -> Source:
        if source.shape != self.shape:
            raise CheckpointError(
                f"{source.key!r} has the shape {list(source.shape)}, not {list(self.shape)}"
                + (", the transpose of torch's Linear weight." if self.transposed else ".")
            )
        return paddle_state.viewed(
            source, lambda tensor: tensor.T if self.transposed else tensor.reshape(self.param.shape)
        )

    def to_paddle(self, tensor: Tensor) -> Any:
        tensor = shards.whole(tensor).cpu()
        return (tensor.T if self.transposed else tensor.reshape(self.shape)).numpy().copy()


def _paddle_params(store: Store, model: nn.Module) -> list[_PaddleParam]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model should be a torch.nn.Module, not {type(model).__name__}.")
    if set(map(store.algorithm_of, store.groups)) != {adam.ALGORITHM}:
        raise CheckpointError(
            f"Only Adam and AdamW exchange state with Paddle, not {type(store.optimizer).__name__}."
        )
    named: dict[Tensor, str] = {param: name for name, param in paddle_names(model)}
    owners: dict[Tensor, tuple[nn.Module, str]] = {}
    for module in model.modules():
        for role, each in module.named_parameters(recurse=False):
            owners.setdefault(each, (module, role))
    params = []
    for group in store.groups:
        for param in group["params"]:
            if param not in named:
                raise ValueError(f"{store.name(param)!r} is not in the model.")
            if param.is_complex():
                raise CheckpointError(f"{store.name(param)!r} is complex, unlike Paddle's state.")
            (module, role), shape = owners[param], tuple(param.shape)
            transposed = isinstance(module, nn.Linear) and role == "weight"
            if transposed:
                shape = shape[::-1]
            elif isinstance(module, nn.LayerNorm):
                shape = (param.numel(),)
            elif isinstance(module, nn.Bilinear) and role == "bias":
                shape = (1, *shape)
            params.append(_PaddleParam(param, group, named[param], transposed, shape))
    return params


def _same_moments(first: Accumulators, second: Accumulators) -> bool:
    pairs = ((moment, second.moments.get(key)) for key, moment in first.moments.items())
    return all(b and torch.equal(a.source.read(), b.source.read()) for a, b in pairs)


def _match(
    params: list[_PaddleParam], own: list[str], model: nn.Module, saved: Mapping[str, Accumulators]
) -> list[_PaddleParam]:
    """The params under the names that the state uses: the optimizer's own, Paddle's, or those of
    the model's state dict, of which a tied parameter has several.
    """
    in_model = defaultdict[Tensor, list[str]](list)
    for name, param in model.named_parameters(remove_duplicate=False):
        in_model[param].append(names.unwrapped(name))
    naming = max(
        [[name] for name in own],
        [[held.name] for held in params],
        [in_model[held.param] for held in params],
        key=lambda each: len(saved.keys() & chain(*each)),
    )
    used = [[name for name in aliases if name in saved] or aliases[:1] for aliases in naming]
    for first, *others in used:
        if other := next((n for n in others if not _same_moments(saved[first], saved[n])), None):
            raise CheckpointError(f"{first!r} and {other!r} are tied here, but not in Paddle.")
    params = [held._replace(name=first) for held, (first, *_) in zip(params, used, strict=True)]
    known = set(chain(*naming))
    for name in saved:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=3, cutoff=0)
            raise CheckpointError(
                f"The Paddle state has {name!r}, and the optimizer does not; the nearest are "
                f"{nearest}. If Paddle named them otherwise, create the optimizer from "
                "(name, parameter) pairs with Paddle's names."
            )
    for held in params:
        if held.name not in saved and held.param.requires_grad:
            raise CheckpointError(
                f"The Paddle state has nothing for {held.name!r}. If Paddle never trained it, "
                "set its requires_grad to False while loading."
            )
    return params


def _entry(held: _PaddleParam, saved: Accumulators) -> Entry:
    wanted = held.moments
    if ("moment2_max" in wanted) != ("moment2_max" in saved.moments):
        amsgrad = "moment2_max" in saved.moments
        raise CheckpointError(
            f"The Paddle state has {'a' if amsgrad else 'no'} "
            f"{flat_key(held.name, 'moment2_max')!r}: create the optimizer with "
            f"amsgrad={amsgrad}."
        )
    entry = Entry(0)
    for key in wanted:
        if key not in saved.moments:
            raise CheckpointError(f"{flat_key(held.name, key)!r} is missing.")
        moment = saved.moments[key]
        entry.moments[key] = replace(moment, sources={key: held.from_paddle(moment.source)})
    return entry


def _step(
    held: _PaddleParam, saved: Accumulators, powers_of: Callable[[float], Powers]
) -> int | str:
    """The step that a parameter's powers stand for, or why they do not tell."""
    for kind in POWERS:
        if kind not in saved.powers:
            return f"{flat_key(held.name, kind)!r} is missing"
        if saved.powers[kind].dtype in HALVES:
            return f"{saved.powers[kind].key!r} has only 16 bits"
    sources = [saved.powers[kind] for kind in POWERS]
    powers = [checks.number(source.key, source.read()) for source in sources]
    betas = tuple(map(float, held.group["betas"]))
    if paddle_steps.exhausted(powers):
        return f"{sources[1].key!r} has left fp32's range"
    if (step := paddle_steps.step_of(powers, [powers_of(beta) for beta in betas])) is None:
        return (
            f"{sources[0].key!r} and {sources[1].key!r}, {powers[0]:.7g} and {powers[1]:.7g}, "
            f"are not one power of betas={betas}; check that these are Paddle's"
        )
    return step


def _settle_steps(found: list[int | str], given: int | None) -> list[int]:
    unknown = [each for each in found if isinstance(each, str)]
    if given is None:
        if unknown:
            raise CheckpointError(f"The step count is unknown: {unknown[0]}. Pass step= to set it.")
        return [int(each) for each in found]
    if unknown or given == max(map(int, found)):
        return [given if isinstance(each, str) else each for each in found]
    warnings.warn(
        f"Using step={given}, though Paddle's state is of step {max(found)}.", stacklevel=3
    )
    return [given] * len(found)


def _extra_bits(store: Store, index: int, masters: Mapping[Tensor, Tensor]) -> int | None:
    """The `extra_weight_bits` with which a group takes over Paddle's master weights."""
    group = store.groups[index]
    bits: int | None = Options.of(group).extra_weight_bits
    if bits is not None and bits != store.adopted.get(index, {}).get("extra_weight_bits"):
        return bits  # The user has chosen how many bits to keep.
    for param in filter(masters.__contains__, group["params"]):
        master = masters[param]
        if master.to(param.dtype).to(master.dtype).allclose(master, 0, 0, equal_nan=True):
            continue
        if param.dtype != torch.bfloat16:
            raise CheckpointError(
                f"{store.name(param)!r} is {param.dtype}, which cannot hold Paddle's master "
                "weight. Use fp32 or bf16 weights, or set extra_weight_bits=0 to have it rounded."
            )
        bits = 16
    return bits


def _split_master(master: Tensor, param: Tensor, bits: int | None) -> tuple[Tensor, Tensor | None]:
    """A master weight as the parameter and its extra bits will hold it."""
    low_dtype = Options(extra_weight_bits=bits).low_dtype(param.dtype)
    if low_dtype is None:
        return master.to(param.dtype), None
    nearest = torch.tensor(dither.NEAREST, dtype=torch.int32, device=master.device)
    return weights.narrow(master.float(), nearest, param.dtype, low_dtype)


@torch.no_grad()
def load_paddle(
    optimizer: torch.optim.Optimizer,
    source: Mapping[str, Any] | PathLike,
    model: nn.Module,
    step: int | None = None,
) -> None:
    """Load the state of Paddle's Adam or AdamW: a file, PaddleNLP's folder, or the flat dict.

    Paddle saves no hyperparameters, so create `optimizer` with the same ones. Master weights, if
    the state has them, are written into the model's parameters, as Paddle's next step would.

    Args:
        model: Gives the parameters Paddle's names, and tells which are Linear weights.
        step: The number of steps taken, for when Paddle's powers of beta no longer tell.

    Raises `CheckpointError`, and changes nothing, if the state does not fit beyond doubt.
    """
    store = store_of(optimizer)
    params, own = _paddle_params(store, model), names.of_groups(store.named_groups())
    step = None if step is None else checks.step("step", step)
    saved = paddle_state.parse(
        source if isinstance(source, Mapping) else paddle_files.read(Path(source))
    )
    params = _match(params, own, model, saved)
    present = [held for held in params if held.name in saved]
    entries = {held.name: _entry(held, saved[held.name]) for held in present}
    powers_of = cache(Powers)
    steps = _settle_steps([_step(held, saved[held.name], powers_of) for held in present], step)
    sources = {held.param: (held, saved[held.name].master) for held in present}
    masters = {p: held.from_paddle(s).read() for p, (held, s) in sources.items() if s}
    positions, groups, bits = iter(range(len(params))), [], dict[Tensor, int | None]()
    for index, group in enumerate(store.named_groups()):
        kept = _extra_bits(store, index, masters)
        bits |= dict.fromkeys(group["params"], kept)
        listed = [next(positions) for _ in group["params"]]
        groups.append({**group, "params": listed, "extra_weight_bits": kept})
    for held, count in zip(present, steps, strict=True):
        entry, param = entries[held.name], held.param
        entry.step = count
        if param in masters:
            masters[param], low = _split_master(masters[param], param, bits[param])
            entry.low = None if low is None else Source.of(f"{MASTERS}[{held.name}]", low)
    own = [held.name for held in params]
    checkpoint = Checkpoint(
        groups, [adam.ALGORITHM] * len(groups), own, list(map(entries.get, own))
    )
    writes = loading.prepare(store, checkpoint)
    for param, weight in masters.items():
        writes.append(Write(shards.local(param).copy_, shards.part_like(weight, param)))
    loading.install(store, writes)


@torch.no_grad()
def to_paddle_state_dict(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Any]:
    """The flat dict of Paddle's Adam or AdamW, as numpy arrays with the moments decoded.

    Pickled with protocol 4 it is a .pdopt file. 16-bit parameters come with master weights, for
    Paddle's `multi_precision=True`.
    """
    store = store_of(optimizer)
    params, powers_of = _paddle_params(store, model), cache(Powers)
    flat: dict[str, Any] = {}
    for held, entry in zip(params, saving.checkpoint_of(store).entries, strict=True):
        param, name, dtype = held.param, held.name, compute_dtype(held.param.dtype)
        if entry is None and not param.requires_grad:
            continue
        # Paddle refuses a state that lacks a parameter, so one that has not stepped gets zeros.
        entry = entry or Entry(0)
        if param.dtype in HALVES:
            low = entry.low and shards.whole(entry.low.read())
            master = weights.widen(shards.whole(param.detach()), low)
            name += MASTER_SUFFIX
            flat.setdefault(MASTERS, {})[held.name] = (name, held.to_paddle(master))
        for key in held.moments:
            moment = entry.moments.get(key)
            value = moment.read().decode(dtype) if moment else torch.zeros_like(param, dtype=dtype)
            flat[flat_key(name, key)] = held.to_paddle(value)
        for key, beta in zip(POWERS, held.group["betas"], strict=True):
            power = [powers_of(float(beta)).after(entry.step)]
            flat[flat_key(name, key)] = torch.tensor(power, dtype=dtype, device="cpu").numpy()
    return flat

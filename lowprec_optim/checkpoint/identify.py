"""Which algorithm a checkpoint is of."""

from collections.abc import Collection, Sequence

from .. import rules
from ..errors import CheckpointError
from ..rules import adam, ademamix, lion, sgd
from ..rules.base import Algorithm, Group
from ..rules.declared import DECLARATION
from ..state.keys import STAMP, STEP, stock_keys

_ADAM_SETTINGS = {"lr", "betas", "eps", "weight_decay"}

FOREIGN_SWITCHES = {
    "correct_bias": True,
    "bias_correction": True,
    "caution": False,
    "corrected_weight_decay": False,
    "clipping_threshold": None,
    "inner_momentum": 0,
}
"""Settings by which other libraries vary our algorithms, and the values that leave them as ours."""
_LOOKALIKES = {
    "AdaBelief": {"exp_avg_var"},
    "AdamP or SGDP": {"wd_ratio"},
    "ADOPT": {"clip_exp"},
    "LAMB or NovoGrad": {"grad_averaging"},
    "LARS": {"trust_coeff"},
    "RMSpropTF": {"lr_in_momentum"},
    "timm's Adafactor": {"eps_scale"},
    "timm's Muon": {"conv_mode"},
    "SGDW": {"caution", "dampening"},
}
"""Algorithms that have the markers of one of ours, and the settings or state that show them."""


def _check_no_lookalike(group: Group, keys: set[str]) -> None:
    found = [name for name, signs in _LOOKALIKES.items() if signs <= {*group, *keys}]
    # timm's NAdamW has the state of its AdamW, and all of its settings but one.
    if group.keys() >= {*_ADAM_SETTINGS, "caution", "maximize"} and "amsgrad" not in group:
        found.append("NAdamW")
    if found:
        raise CheckpointError(
            f"The checkpoint is of {found[0]}, an algorithm that lowprec_optim does not have."
        )


def _is_stock(algorithm: Algorithm, group: Group, keys: set[str], loading: bool) -> bool:
    """Whether another library's group, whose states have these keys, is of an algorithm."""
    known = set(stock_keys(algorithm))
    if keys and keys.isdisjoint(known):
        # Only SGD without momentum can have a state that is all some wrapper's.
        return algorithm is sgd.ALGORITHM and "nesterov" in group and not group.get("momentum")
    if algorithm is ademamix.ALGORITHM and len(group.get("betas", ())) != 3:
        return False  # All of bitsandbytes' optimizers with two states have its other settings.
    if algorithm is lion.ALGORITHM:
        # Many optimizers have Lion's few settings, so it must have no sign of theirs.
        plain = {"eps", "maximize"}.isdisjoint(group) and (loading or keys <= known)
        timms = "eps" not in group and "caution" in group and not group.get("maximize")
        return (plain or (timms and keys <= known)) and algorithm.markers <= group.keys()
    if algorithm is adam.ALGORITHM and group.keys() >= _ADAM_SETTINGS and "amsgrad" not in group:
        # torch's RAdam has Adam's state, and of Adam's newest settings lacks only `fused`.
        if "decoupled_weight_decay" in group and "fused" not in group:
            return False
        return {"exp_avg", "exp_avg_sq"} <= keys <= known if keys else loading
    return algorithm.markers <= group.keys()


def algorithms(
    groups: Sequence[Group],
    keys: Collection[str],
    recorded: object = None,
    loading: Algorithm | None = None,
) -> list[Algorithm]:
    """The algorithm of each group: as `recorded` by name, or else as the groups and the `keys` of
    their states show. The algorithm of the optimizer that is `loading` is tried first.
    """
    if any(DECLARATION in group for group in groups):
        try:
            return [rules.declared.parse(str(group.get(DECLARATION))) for group in groups]
        except ValueError as error:
            raise CheckpointError(f"In 'param_groups': {error}") from None
    if isinstance(recorded, list | tuple) and len(recorded) == len(groups):
        if unknown := [name for name in recorded if str(name) not in rules.ALGORITHMS]:
            raise CheckpointError(
                f"The checkpoint is of {unknown[0]!r:.80}, which this lowprec_optim does not have."
            )
        # The groups may have been reordered since. Those of MuonAdamW say what they are.
        return [
            (group.keys() >= rules.MUON_ADAMW and rules.marked(group)) or rules.ALGORITHMS[name]
            for group, name in zip(groups, recorded, strict=True)
        ]
    found, own = [], set(keys) - {STEP}
    for group in groups:
        # Release 0.1 recorded nothing in state dicts, and distributed checkpointing drops it.
        ours = STAMP in keys or "moment_dtype" in group or group.keys() >= rules.MUON_ADAMW
        if not ours:
            _check_no_lookalike(group, own)
        candidates = filter(None, (loading, *rules.ALGORITHMS.values()))
        stock = (each for each in candidates if _is_stock(each, group, own, each is loading))
        if (algorithm := rules.marked(group) if ours else next(stock, None)) is None:
            settings = sorted(str(key) for key in group if key not in ("params", "param_names"))
            raise CheckpointError(
                f"The checkpoint is of an unknown optimizer, with the settings {settings} and the "
                f"state {sorted(map(str, keys))}."
            )
        found.append(algorithm)
    return found

"""Muon and AdamW as one optimizer."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import AdamW as TorchAdamW
from torch.optim import Muon as TorchMuon
from torch.optim.optimizer import ParamsT

from ..rules import adam, muon
from ..rules.base import Algorithm, Group
from ..state.names import unwrapped
from .base import Optimizer
from .muon import check_settings, muon_defaults
from .settings import GradDtype, MomentDtype, arguments_in, stock_defaults

_HEADS = ("lm_head", "head", "classifier", "score", "conv_out")
_TOP_HEADS = ("fc", "output", "out")  # Deeper in a model, these name hidden layers.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (nn.Linear, *_CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NOT_HIDDEN = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def _wrappers(module: nn.Module) -> list[nn.Module]:
    """A module, the one that it merely wraps (as DDP and torch.compile do), and so on."""
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    has_own = any(True for _ in module.parameters(recurse=False))
    wraps = len(children) == 1 and not has_own and not isinstance(module, nn.ModuleList)
    return [module, *_wrappers(children[0])] if wraps else [module]


def _head(model: nn.Module) -> list[Any]:
    """The output layers: as the model says, else by their names, else the last layer."""
    wrappers = _wrappers(model)
    for each in wrappers:
        if (own := getattr(each, "get_output_embeddings", lambda: None)()) is not None:
            return [own]
    modules = list(model.named_modules())
    named = [m for name, m in modules if name.rpartition(".")[2] in _HEADS]
    named += (m for each in wrappers for name, m in each.named_children() if name in _TOP_HEADS)
    # A backbone has no head: it ends inside one of a list of blocks.
    blocks = [block for _, each in modules if isinstance(each, nn.ModuleList) for block in each]
    repeated = {
        module
        for block in blocks
        for name, module in block.named_modules()
        if unwrapped(f"{name}.").strip(".")
    }
    layers = [m for _, m in modules if isinstance(m, _LAYERS)]
    return named or [layer for layer in layers[-1:] if layer not in repeated]


def _split(model: nn.Module) -> list[dict[str, Any]]:
    outer = [*_head(model), *(m for m in model.modules() if isinstance(m, _NOT_HIDDEN))]
    excluded = {param for module in outer for param in module.parameters()}
    kinds = (nn.Conv1d, nn.ConvTranspose1d)
    filters = {p for m in model.modules() if isinstance(m, kinds) for p in m.parameters()}
    hidden, flattened, rest = ({"params": list[Any](), "use_muon": x} for x in (True, True, False))
    for name, param in model.named_parameters():
        matrix = sum(size > 1 for size in param.shape) > 1
        # Learned positions and tokens are often bare parameters.
        embeds = "embed" in name.rpartition(".")[2] or name.endswith(("_token", "_tokens"))
        group: Any = flattened if param in filters else hidden
        group = group if matrix and param not in excluded and not embeds else rest
        group["params"].append((name, param))
    return [group for group in (hidden, rest, flattened | {"flatten": True}) if group["params"]]


class MuonAdamW(Optimizer):
    """`Muon` for hidden matrices and `AdamW` for the rest, with the storage options of `Adam`.

    Args:
        params: A module, whose embeddings, output head and vectors go to AdamW. Or param groups,
            each with `use_muon` true or false. Muon takes a tensor of three dimensions as a stack
            of matrices, unless its group has `flatten=True`, and flattens one of more.
        weight_decay: Unset: 0.1 for Muon and 0.01 for AdamW.
        eps: AdamW's. Muon's is 1e-7, unless its group says otherwise.
    """

    _fixed: ClassVar[Group] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float | None = None,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        both = {"lr": lr} | ({} if weight_decay is None else {"weight_decay": weight_decay})
        defaults = muon_defaults(
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            **both,
        )
        # Every group has every setting, since schedulers write the same ones into all.
        own = {key: defaults[key] for key in ("weight_decay", "eps")}
        defaults |= stock_defaults(TorchAdamW, betas=betas, eps=eps, **both)
        defaults |= {"flatten": False, "muon_defaults": own}
        params = _split(params) if isinstance(params, nn.Module) else params
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    @classmethod
    def _algorithm_of(cls, group: Group) -> Algorithm:
        return muon.ALGORITHM if group["use_muon"] else adam.ALGORITHM

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict) or param_group.get("use_muon") not in (True, False):
            raise ValueError(
                "MuonAdamW takes a module, or param groups that each have use_muon=True or False."
            )
        for key, value in self.defaults["muon_defaults"].items() if param_group["use_muon"] else ():
            param_group.setdefault(key, value)
        super().add_param_group(param_group)
        del param_group["muon_defaults"]

    def _check_arguments(self, group: Group) -> None:
        if group["use_muon"]:
            muon_defaults(**arguments_in(group, TorchMuon))
        else:
            stock_defaults(TorchAdamW, **arguments_in(group, TorchAdamW))

    def _check_group(self, group: Group) -> None:
        check_settings(group)
        if group["use_muon"] and (flat := [p for p in group["params"] if p.ndim < 2]):
            raise ValueError(
                f"Muon needs matrices, but a group with use_muon=True has a parameter of the shape "
                f"{list(flat[0].shape)}. Put it in a group with use_muon=False."
            )

"""The table of optimizers that drives every generic test."""

import importlib
from typing import NamedTuple

import pytest
import torch

import lowprec_optim as lp

from .helpers import randn

SHAPES = [(33, 47), (70,), (), (3, 4, 5), (1, 9)]
MATRICES = [(33, 47), (40, 8), (16, 16)]


class Case(NamedTuple):
    name: str
    stock: str
    options: dict
    """Settings under which it has every buffer that it can have."""
    variants: list
    """Between them, every setting at a value that is not its default."""
    movement: float = 0.02
    """How far fp16 moments may end from the stock class, relative to the weights' movement."""
    rounding: float = 2e-5
    """The same for fp32 moments."""
    shapes: list = SHAPES
    wide: bool = True
    """Whether the stock class computes in fp64."""

    @property
    def cls(self):
        return getattr(lp, self.name)

    @property
    def moment(self):
        """The name of one of its moments."""
        return self.cls._algorithm.buffers[0].name if self.name != "RMSprop" else "moment1"

    @property
    def moment_keys(self):
        return [buffer.stock_key for buffer in self.cls._algorithm.buffers]

    def build(self, target, dtype=None, **options):
        return target.build(self.cls, randn(self.shapes), dtype, **{**self.options, **options})

    def build_stock(self, tensors, **options):
        params = [t.detach().cpu().clone().requires_grad_() for t in tensors]
        return getattr(importlib.import_module(self.stock), self.name)(params, **options)


_ADAM = [
    {},
    {"lr": 0.01, "betas": (0.7, 0.9), "eps": 0.1, "weight_decay": 0.3, "maximize": True},
    {
        "lr": torch.tensor(0.01),
        "betas": (torch.tensor(0.8), torch.tensor(0.5)),
        "amsgrad": True,
    },
]
CASES = [
    Case("AdamW", "torch.optim", {"lr": 0.01}, _ADAM),
    Case(
        "Adam",
        "torch.optim",
        {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1},
        [*_ADAM, {"lr": 0.01, "weight_decay": 0.3, "decoupled_weight_decay": True}],
    ),
    Case(
        "SGD",
        "torch.optim",
        {"lr": 0.01, "momentum": 0.9, "dampening": 0.1},
        [
            {"lr": 0.01},
            {"lr": 0.01, "momentum": 0.8, "dampening": 0.5},
            {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.2, "maximize": True},
        ],
    ),
    Case(
        "RMSprop",
        "torch.optim",
        {"lr": 0.001, "momentum": 0.9, "centered": True},
        [
            {},
            {
                "lr": 0.003,
                "alpha": 0.8,
                "eps": 0.1,
                "weight_decay": 0.2,
                "maximize": True,
                "momentum": 0.5,
            },
            {"centered": True},
        ],
    ),
    Case(
        "Lion",
        "lion_pytorch",
        {"lr": 0.01},
        [{"lr": 0.003, "betas": (0.5, 0.8), "weight_decay": 0.3}],
        movement=0.05,
    ),
    Case(
        "Adafactor",
        "transformers.optimization",
        {"beta1": 0.9},
        [
            {},
            {"eps": (0.01, 2.0), "clip_threshold": 0.5, "decay_rate": -0.3, "weight_decay": 0.2},
            {
                "lr": 0.01,
                "relative_step": False,
                "scale_parameter": False,
                "beta1": 0.5,
                "weight_decay": 0.2,
            },
            {"warmup_init": True, "eps": (1e-30, 1000.0)},
        ],
    ),
    Case(
        "Adagrad",
        "torch.optim",
        {"lr": 0.1},
        [
            {
                "lr": 0.05,
                "lr_decay": 0.1,
                "weight_decay": 0.2,
                "initial_accumulator_value": 3.0,
                "eps": 0.1,
                "maximize": True,
            }
        ],
    ),
    Case(
        "AdEMAMix",
        "bitsandbytes.optim",
        {"lr": 0.01},
        [
            {
                "lr": 0.003,
                "betas": (0.7, 0.9, 0.99),
                "alpha": 3.0,
                "t_alpha": 5,
                "t_beta3": 8,
                "eps": 0.1,
                "weight_decay": 0.3,
            }
        ],
        rounding=1e-4,  # Its own fp32 arithmetic is off by more than ours.
        wide=False,
    ),
    Case(
        "AdamWScheduleFree",
        "schedulefree",
        {"lr": 0.01},
        [
            {
                "lr": 0.03,
                "betas": (0.7, 0.9),
                "eps": 0.1,
                "weight_decay": 0.3,
                "warmup_steps": 5,
                "r": 0.5,
                "weight_lr_power": 1.0,
            }
        ],
    ),
    Case(
        "Prodigy",
        "prodigyopt",
        {"lr": 1.0, "d0": 0.01},
        [
            {
                "lr": 0.5,
                "d0": 0.02,
                "betas": (0.7, 0.9),
                "beta3": 0.8,
                "eps": 0.1,
                "weight_decay": 0.3,
                "decouple": False,
                "use_bias_correction": True,
                "safeguard_warmup": True,
                "d_coef": 3.0,
                "growth_rate": 1.1,
            },
            {
                "lr": 1.0,
                "d0": 0.01,
                "d_coef": 9.0,
                "betas": (0.0, 0.9),
                "weight_decay": 0.3,
                "slice_p": 3,
            },
        ],
    ),
    # Muon works in bf16, so a last fp32 bit can come out as bf16's rounding error, 2^-8.
    Case(
        "Muon",
        "torch.optim",
        {"lr": 0.01},
        [
            {
                "lr": 0.01,
                "weight_decay": 0.3,
                "momentum": 0.7,
                "nesterov": False,
                "adjust_lr_fn": "match_rms_adamw",
            },
            {
                "lr": 0.01,
                "ns_coefficients": (1.5, -0.5, 0.0),
                "ns_steps": 3,
                "eps": 100.0,
                "adjust_lr_fn": "original",
            },
        ],
        movement=0.05,
        rounding=2**-8,
        shapes=MATRICES,
    ),
]
ELEMENTWISE = [case for case in CASES if case.name not in ("Adafactor", "Muon", "Prodigy")]
BY_NAME = {case.name: case for case in CASES}

every_optimizer = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_elementwise = pytest.mark.parametrize("case", ELEMENTWISE, ids=lambda case: case.name)
every_variant = pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param(case, options, id=f"{case.name}-{index}")
        for case in CASES
        for index, options in enumerate([case.options, *case.variants])
    ],
)

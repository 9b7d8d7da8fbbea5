"""The recipes of docs/frameworks.md whose hosts install here."""

import re

import pytest

from ..helpers import ROOT
from ..integrations.test_launcher import RUN, launch

PAGE = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")

# timm's optimizers do not use torchvision, whose wheel does not import beside a CPU-only torch.
WITHOUT_TORCHVISION = """
import sys
from unittest.mock import MagicMock
for name in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
    sys.modules[f"torchvision{name}"] = MagicMock(FrozenBatchNorm2d=type("Frozen", (), {}))
import timm.optim, torch
model = timm.create_model("test_vit")
"""
ONE_STEP = """
model(torch.ones(1, 3, 160, 160)).sum().backward()
opt.step()
import lowprec_optim as lp
print(sorted({row["dtype"] for row in lp.inspect(opt).to_records()}))
print([group["weight_decay"] for group in opt.param_groups])
"""
EXPECTED = "['fp16', 'int8']\n[0.0, 0.05]\n"


def recipe(title):
    """The first block of code in a section."""
    return re.search(rf"^## {title}\n.*?^```\w+\n(.*?)^```", PAGE, re.S | re.M)[1]


def test_timm_by_a_registered_name(tmp_path):
    result = launch(tmp_path, WITHOUT_TORCHVISION + recipe("timm") + ONE_STEP, "scripts/train.py")
    assert result.stdout == EXPECTED, result.stderr


def test_timm_under_the_launcher(tmp_path):
    code = 'opt = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.05)'
    command = [*RUN, "--moment-dtype", "int8", "scripts/train.py"]
    result = launch(tmp_path, WITHOUT_TORCHVISION + code + ONE_STEP, *command)
    assert result.stdout == EXPECTED, result.stderr


LIGHTNING = """
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

defaults = {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False}
(opt,) = LightningCLI(BoringModel, trainer_defaults=defaults).trainer.optimizers
print("made", type(opt).__module__.partition(".")[0], opt.defaults.get("moment_dtype"))
"""


def lightning_commands():
    lines = recipe("LightningCLI").splitlines()
    starts = {"python": [], "lowprec-optim": RUN[:2]}
    return [starts[line.split()[0]] + line.split()[1:] for line in lines]


@pytest.mark.parametrize("command", lightning_commands(), ids=["by path", "launcher"])
def test_lightning_cli(tmp_path, command):
    command = [word.replace("main.py", "scripts/train.py") for word in command]
    result = launch(tmp_path, LIGHTNING, *command)
    assert result.stdout.endswith("made lowprec_optim int8\n"), result.stderr

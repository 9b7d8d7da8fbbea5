"""Tensors are made on their device, and nothing slows XLA."""

import ast

import torch

import lowprec_optim as lp

from .family import every_optimizer
from .helpers import ROOT, assert_same, params_of, train


def data_attributes(source):
    """The lines that use `.data`, other than on an array's `ctypes`."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and node.attr == "data"
        and getattr(node.value, "attr", "") != "ctypes"
    ]


def test_the_library_never_uses_data():
    assert data_attributes("array.ctypes.data\np.grad.data") == [2]
    found = {p: data_attributes(p.read_bytes()) for p in ROOT.glob("lowprec_optim/**/*.py")}
    assert ROOT / "lowprec_optim" / "optimizers" / "base.py" in found
    assert {path: lines for path, lines in found.items() if lines} == {}


@every_optimizer
def test_a_step_makes_state_on_the_device_and_reads_nothing_back(case):
    """A meta tensor has no values, so `.item()` or a branch on one would raise."""
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in case.shapes]
    opt = train(case.cls(params, **case.options, moment_dtype="fp16"), 3)
    on_host = {key for key, value in opt.state[params[0]].items() if not value.is_meta}
    assert on_host == {"step", "_stamp"}


def test_a_model_built_on_meta_and_materialised_later():
    model, plain = torch.nn.Linear(4, 4, device="meta"), torch.nn.Linear(4, 4)
    opt = lp.AdamW(model.parameters(), moment_dtype="fp16")
    for p, value in zip(model.parameters(), plain.parameters(), strict=True):
        torch.utils.swap_tensors(p, torch.nn.Parameter(value.detach().clone()))
    assert_same(train(opt, 3), train(lp.AdamW(plain.parameters(), moment_dtype="fp16"), 3))


def test_the_default_device_touches_nothing(target, tmp_path):
    opt, expected = (target.build(lp.AdamW, [torch.ones(9)], moment_dtype="fp16") for _ in "ab")
    for each in (opt, expected):
        params_of(each)[0].grad = torch.ones(9, device=target.device)
    expected.step()
    with torch.device("meta"):
        opt.step()
        lp.save(opt, tmp_path / "f")
        lp.load(opt, tmp_path / "f")
    assert_same(opt, expected)

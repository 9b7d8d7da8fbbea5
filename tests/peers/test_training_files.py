"""Checkpoints that timm and the Muon package have written themselves."""

import muon
import pytest
import torch
import torch.distributed as dist

import lowprec_optim as lp

from ..distributed.conftest import stop_ranks  # noqa: F401
from ..distributed.ranks import on_ranks
from ..helpers import error, flat, randn, run_python, train, weights
from .test_recipes import WITHOUT_TORCHVISION

SHAPES = [(16, 24), (32, 16), (16, 24), (24, 24), (7,), (5, 3)]


def run(opt, params, steps):
    for number in steps:
        for param, grad in zip(params, randn(SHAPES, number), strict=True):
            param.grad = grad
        opt.step()
    return flat(params)


def assert_muon_adamw_takes_over(cls, merged=lambda state_dict: state_dict):
    theirs, ours = ([t.requires_grad_() for t in randn(SHAPES)] for _ in range(2))

    def groups(params):
        return [{"params": params[:4], "use_muon": True}, {"params": params[4:], "use_muon": False}]

    stock = cls([group | {"weight_decay": 0.05} for group in groups(theirs)])
    start, opt = run(stock, theirs, range(1, 6)), lp.MuonAdamW(groups(ours))
    for param, value in zip(ours, theirs, strict=True):
        param.detach().copy_(value)
    opt.load_state_dict(merged(stock.state_dict()))
    moved, expected = (run(*each, range(6, 9)) - start for each in [(opt, ours), (stock, theirs)])
    assert error(moved, expected) < 0.03  # Both orthogonalize in bf16.
    assert error(moved[-22:], expected[-22:]) < 1e-3


def test_the_single_device_class():
    assert_muon_adamw_takes_over(muon.SingleDeviceMuonWithAuxAdam)


@on_ranks(2)
def test_the_distributed_class_needs_the_state_of_all_ranks():
    def merged(state_dict):
        dist.all_gather_object(states := [None, None], state_dict["state"])
        return state_dict | {"state": states[0] | states[1]}

    # gloo gathers only tensors of one size, which NCCL does not ask for.
    def all_gather(tensors, _):
        for rank, tensor in enumerate(tensors):
            dist.broadcast(tensor, rank)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather", all_gather)
        with pytest.raises(lp.CheckpointError, match="all ranks"):
            assert_muon_adamw_takes_over(muon.MuonWithAuxAdam)
        assert_muon_adamw_takes_over(muon.MuonWithAuxAdam, merged)


TIMM = """
import argparse, timm.utils
from tests.helpers import randn, train
for name in sys.argv[2:]:
    params = [t.requires_grad_() for t in randn([(4, 3), (5,)])]
    opt = train(timm.optim.create_optimizer_v2(params, name, lr=0.01, weight_decay=0.1), 3)
    saver = timm.utils.CheckpointSaver(model, opt, argparse.Namespace(model="test_vit"))
    saver._save(f"{sys.argv[1]}/{name}.pth.tar", epoch=1, metric=0.5)
    before = [param.detach().clone() for param in params]
    torch.save([before, train(opt, 3, 4).param_groups[0]["params"]], f"{sys.argv[1]}/{name}.run")
"""
SAME = {"adamw": lp.AdamW, "adamwlegacy": lp.AdamW, "sgd": lp.SGD, "lion": lp.Lion}
OTHERS = {
    "adabelief": (lp.AdamW, "AdaBelief"),
    "adafactor": (lp.Adafactor, "timm's Adafactor"),
    "adamp": (lp.AdamW, "AdamP"),
    "adopt": (lp.AdamW, "ADOPT"),
    "lamb": (lp.AdamW, "LAMB"),
    "lars": (lp.SGD, "LARS"),
    "muon": (lp.AdamW, "timm's Muon"),
    "nadamw": (lp.AdamW, "NAdamW"),
    "novograd": (lp.AdamW, "LAMB or NovoGrad"),
    "rmsproptf": (lp.RMSprop, "RMSpropTF"),
    "sgdw": (lp.SGD, "SGDW"),
}


def test_timms_files_resume_or_are_refused_by_name(tmp_path):
    result = run_python(WITHOUT_TORCHVISION + TIMM, tmp_path, *SAME, *OTHERS)
    assert result.returncode == 0, result.stderr
    for name, cls in SAME.items():
        before, after = torch.load(tmp_path / f"{name}.run")
        lp.convert(tmp_path / f"{name}.pth.tar", tmp_path / name, "fp32")
        opt = cls([t.requires_grad_() for t in before])
        lp.load(opt, tmp_path / name)
        assert (weights(train(opt, 3, 4)) - flat(after)).abs().max() < 1e-6, name
    for name, (cls, called) in OTHERS.items():
        path, (before, _) = tmp_path / f"{name}.pth.tar", torch.load(tmp_path / f"{name}.run")
        with pytest.raises(lp.CheckpointError, match=f"is of {called}"):
            lp.convert(path, tmp_path / name, "fp32")
        opt = cls([t.requires_grad_() for t in before])
        with pytest.raises(lp.CheckpointError, match=f"is of {called}"):
            opt.load_state_dict(torch.load(path, weights_only=False)["optimizer"])

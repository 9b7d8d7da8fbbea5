"""MuonAdamW against torch's Muon and AdamW side by side."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec_optim as lp

from ..helpers import Target, assert_same, error, flat, params_of, randn, step, train, weights


def model():
    torch.manual_seed(0)
    layers = {
        "tokens": nn.Embedding(9, 8),
        "conv": nn.Conv2d(2, 8, 3),
        "line": nn.Conv1d(4, 8, 3, bias=False),
        "hidden": nn.Linear(8, 8),
        "norm": nn.LayerNorm((2, 4)),
        "last": nn.Linear(8, 5),
    }
    made = nn.ModuleDict(layers)
    made.experts, made.pos_embed = (nn.Parameter(torch.randn(3, 6, 4)) for _ in "ab")
    return made


def by_muon(opt):
    return {
        name for group in opt.param_groups if group["use_muon"] for name in group["param_names"]
    }


def test_it_follows_torchs_two_optimizers(target):
    net = model().to(target.params([torch.ones(1)])[0].device)
    opt = lp.MuonAdamW(net, lr=0.02, backend=target.backend)
    assert by_muon(opt) == {"experts", "conv.weight", "line.weight", "hidden.weight"}
    names = [name for group in opt.param_groups for name in group["param_names"]]

    def pieces(tensors):
        named = list(zip(names, tensors, strict=True))
        stacks = [
            t if n == "experts" else t.flatten(1)[None] for n, t in named if n in by_muon(opt)
        ]
        return [m for stack in stacks for m in stack], [
            t for n, t in named if n not in by_muon(opt)
        ]

    start = pieces([p.detach().cpu().clone() for p in params_of(opt)])
    stocks = [
        cls([t.clone().requires_grad_() for t in part], lr=0.02)
        for cls, part in zip((torch.optim.Muon, torch.optim.AdamW), start, strict=True)
    ]
    for number in range(4):
        step(opt, grads := randn([p.shape for p in params_of(opt)], number))
        for stock, part in zip(stocks, pieces(grads), strict=True):
            step(stock, part)
    for ours, stock, first, allowed in zip(
        pieces(params_of(opt)), stocks, start, (2**-8, 1e-5), strict=True
    ):
        assert error(flat(ours) - flat(first), weights(stock) - flat(first)) < allowed


def test_a_language_models_tied_head_and_positions_go_to_adamw():
    from transformers import GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert by_muon(lp.MuonAdamW(net)) == {f"transformer.h.0.{layer}.weight" for layer in layers}


def test_a_backbone_has_no_head_and_a_convolution_can_be_one():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in "ab")
    assert by_muon(lp.MuonAdamW(blocks)) == {"0.0.weight", "1.0.weight"}
    assert by_muon(lp.MuonAdamW(nn.Sequential(nn.Linear(4, 4), nn.Conv2d(4, 3, 3)))) == {"0.weight"}
    (only,) = lp.MuonAdamW(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))).param_groups
    assert not only["use_muon"]


def test_one_scheduler_one_checkpoint_and_one_report(tmp_path):
    opt, resumed = (lp.MuonAdamW(model(), moment_dtype="fp16", backend="torch") for _ in "ab")
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9)
    for number in range(3):
        train(opt, 1, number)
        schedule.step()
    lp.save(opt, tmp_path / "f")
    lp.load(resumed, tmp_path / "f")
    assert_same(resumed, opt, ["state", "groups"])
    resumed.load_state_dict(opt.state_dict())
    assert_same(resumed, opt, ["state", "groups"])
    assert "MuonAdamW" in str(lp.inspect(tmp_path / "f"))
    with pytest.raises(lp.CheckpointError, match="MuonAdamW cannot be loaded into AdamW"):
        lp.load(lp.AdamW(params_of(opt)), tmp_path / "f")


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket.__name__.endswith("mm")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("shape", [(24, 40), (200, 96)])
def test_matrices_of_one_shape_are_one_batch_with_the_same_result(shape):
    cpu, shapes = Target("torch", "cpu"), [shape] * 5
    opt = cpu.build(lp.Muon, randn(shapes))
    with Products() as products:
        step(opt, grads := randn(shapes, 1))
    assert products.count == 15
    for p, start, grad in zip(params_of(opt), randn(shapes), grads, strict=True):
        step(alone := cpu.build(lp.Muon, [start]), [grad])
        assert torch.equal(p, *params_of(alone))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([torch.ones(2, 2)], "use_muon=True or False"),
        ([{"params": [torch.ones(2)], "use_muon": True}], r"needs matrices.*\[2\]"),
    ],
)
def test_groups_that_do_not_say_or_do_not_fit_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        lp.MuonAdamW(params)


@pytest.mark.parametrize("shape", [(16, 256), (64, 16)])
def test_spectral_unclamped_scales_the_rate_by_the_root_of_the_aspect(shape):
    (start,), factor = randn([shape]), min(1, shape[0] / shape[1]) ** 0.5
    stock = torch.optim.Muon([start.clone().requires_grad_()], lr=0.01 * factor, weight_decay=0)
    options = {"lr": 0.01, "weight_decay": 0, "adjust_lr_fn": "spectral_unclamped"}
    opt = Target("torch", "cpu").build(lp.Muon, [start], **options)
    moved = [weights(train(each, 3)) - flat([start]) for each in (opt, stock)]
    assert error(*moved) < 2**-8


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


@pytest.mark.parametrize("head", ["output", "fc", "last"])
@pytest.mark.parametrize(
    "wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel, Wrapper]
)
def test_a_wrapped_model_is_split_as_the_bare_one(wrap, head):
    parts = {"embed": nn.Embedding(9, 8), "layers": nn.ModuleList([nn.Sequential(nn.Linear(8, 8))])}
    own = {head: nn.Linear(8, 9)}
    bare = nn.ModuleDict(parts | own if head == "last" else own | parts)
    for each in (bare, wrap(bare)):
        (hidden,) = (g["params"] for g in lp.MuonAdamW(each).param_groups if g["use_muon"])
        assert list(map(id, hidden)) == [id(bare["layers"][0][0].weight)]


def test_groups_that_a_trainer_has_reordered_resume_exactly():
    def build(tensors, order):
        groups = [{"params": [tensors[i].detach().clone()], "use_muon": i == 1} for i in order]
        return lp.MuonAdamW(groups, moment_dtype="fp16")

    source = train(build(randn([(8, 8)] * 2), [0, 1]), 2)
    saved, opt = source.state_dict(), build(params_of(source), [1, 0])
    saved["state"] = {0: saved["state"][1], 1: saved["state"][0]}
    saved["param_groups"] = [g | {"params": [i]} for i, g in enumerate(saved["param_groups"][::-1])]
    opt.load_state_dict(saved)
    grads = randn([(8, 8)] * 2, seed=9)
    step(source, grads)
    step(opt, grads[::-1])
    assert torch.equal(flat(params_of(opt)[::-1]), weights(source))

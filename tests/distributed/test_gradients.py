"""8-bit gradients on several ranks."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lowprec_optim as lp
from lowprec_optim.gradients.packed import PackedGrad
from lowprec_optim.tensors import shards

from ..helpers import error, flat, randn
from .ranks import on_ranks
from .sharding import (
    assert_identical,
    assert_same_on_all_ranks,
    everything,
    load_folder,
    mesh,
    save_folder,
    weights,
)
from .test_sharded_steps import fsdp1


class Network(nn.Module):
    """On two ranks, the first layer's shards are uneven, and one of the last layer's is empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.expert = nn.Linear(80, 65), nn.Linear(65, 65)
        self.last = nn.Linear(65 * 65, 1)

    def forward(self, number, use_expert=True):
        x = self.first(*randn([(4, 80)], number)).tanh()
        x = self.expert(x) if use_expert else x
        return (self.last((x[:, None] * x[..., None]).flatten(1)) - 1).square().mean()


def sharded(**options):
    model = Network()
    for module in (model.first, model):
        fully_shard(module, mesh=mesh(), **options)
    return model


def packed(model):
    return [isinstance(shards.local(p.grad), PackedGrad) for p in model.parameters()]


def fit(model, opt, numbers, clip=clip_grad_norm_, set_to_none=True):
    for number in numbers:
        for part in range(3):
            model(100 * number + 10 * part + dist.get_rank()).backward()
        clip(model.parameters(), 0.5)
        opt.step()
        opt.zero_grad(set_to_none)
    return opt


def distance_from_dense(make, cls=lp.SGD, clip=clip_grad_norm_, **options):
    moves = []
    for grad_dtype in ("int8", None):
        opt = cls((model := make()).parameters(), lr=1e-3, grad_dtype=grad_dtype, **options)
        start = flat(weights(opt))
        moves.append(flat(weights(fit(model, opt, range(3), clip))) - start)
    return error(*moves)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2)
def test_fsdp2_trains_as_with_dense_gradients(offload, clip):
    policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
    assert 1e-4 < distance_from_dense(lambda: sharded(**policy), clip=clip, momentum=0.9) < 0.03


@pytest.mark.parametrize("moment_dtype", ["fp16", "int8"])
@pytest.mark.parametrize("cls", [lp.SGD, lp.Adafactor])
@on_ranks(2)
def test_so_it_does_with_our_own_clipping_and_whole_tensor_stages(cls, moment_dtype):
    options = {"relative_step": False, "beta1": 0.9} if cls is lp.Adafactor else {"momentum": 0.9}
    options |= {"moment_dtype": moment_dtype, "max_grad_norm": 0.1}
    assert 1e-4 < distance_from_dense(sharded, cls, **options) < 0.04


@on_ranks(2)
def test_fsdp2_packs_the_shards_and_no_small_gradient_keeps_their_buffer_alive():
    model = sharded(mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    opt = lp.AdamW(model.parameters(), grad_dtype="int8")
    model.to("cpu")  # This swaps each parameter's contents.
    for number in range(2):
        model(number).backward()
        assert packed(model) == [True, False] * 3
        bias = model.first.bias.grad.to_local()
        assert bias.untyped_storage().nbytes() == bias.nbytes
    opt.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(2)
def test_fsdp2_resumes_exactly(tmp_path, set_to_none):
    def build():
        model = sharded()
        return model, lp.AdamW(model.parameters(), moment_dtype="int8", grad_dtype="int8")

    run, resumed = build(), build()
    fit(*run, range(2), set_to_none=set_to_none)
    save_folder(*run, tmp_path)
    load_folder(*resumed, tmp_path)
    ends = [everything(fit(*each, range(2, 4), set_to_none=set_to_none)) for each in (run, resumed)]
    assert_identical(*ends)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("bucket_view", [False, True])
@on_ranks(2)
def test_ddp_keeps_replicas_identical_when_ranks_use_other_parameters(bucket_view, set_to_none):
    moves, rank = [], dist.get_rank()
    for grad_dtype in ("int8", None):
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": bucket_view}
        model = DistributedDataParallel(Network(), **options)
        opt = lp.SGD(model.parameters(), lr=0.01, momentum=0.9, grad_dtype=grad_dtype)
        start = flat(weights(opt))
        for number in range(4):
            parts = 2 + rank
            for part in range(parts):
                with model.no_sync() if part < parts - 1 else contextlib.nullcontext():
                    model(10 * number + part + 100 * rank, rank == number % 2).backward()
            assert bucket_view or packed(model) == [bool(grad_dtype), False] * 3
            clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
            opt.zero_grad(set_to_none)
        assert_same_on_all_ranks(everything(opt))
        moves.append(flat(weights(opt)) - start)
    assert error(*moves) < 0.03


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_a_collective_on_a_gradient_reaches_it(async_op):
    param, grads = torch.zeros(64, 64, requires_grad=True), randn([(64, 64)] * 2)
    opt = lp.SGD([param], lr=1.0, grad_dtype="int8")
    param.backward(grads[dist.get_rank()])
    if work := dist.all_reduce(param.grad, async_op=async_op):
        work.wait()
    param.grad /= 2
    opt.step()
    assert error(-param.detach(), sum(grads) / 2) < 0.02
    assert_same_on_all_ranks(param.detach())


@on_ranks(2)
def test_a_gradient_can_be_sent_but_not_received_into():
    param, other = torch.zeros(64, 64, requires_grad=True), 1 - dist.get_rank()
    _opt, received = lp.SGD([param], grad_dtype="int8"), torch.empty(64, 64)
    param.backward(torch.full((64, 64), 1.0 + dist.get_rank()))
    sending = dist.isend(param.grad, other)
    dist.recv(received, other)
    sending.wait()
    assert error(received, torch.full((64, 64), 1.0 + other)) < 1e-3
    with pytest.raises(RuntimeError, match="receive into"):
        dist.recv(param.grad, other)


@on_ranks(2)
def test_fsdp1_is_refused():
    with pytest.raises(ValueError, match=r"grad_dtype.*FSDP1"):
        lp.AdamW(fsdp1().parameters(), grad_dtype="int8")

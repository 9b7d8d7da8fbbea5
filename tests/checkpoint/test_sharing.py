"""A load makes no second copy of the state, and yet shares no write with its source."""

import copy
import io
import weakref

import pytest
import torch

import lowprec_optim as lp

from ..helpers import assert_same, params_of, randn, snapshot, stored, train

SHAPES = [(40, 130), (7,)]
STORAGE = [{"moment_dtype": each} for each in ("int4", "int8", "fp16", "fp32")] + [
    {"extra_weight_bits": 8}
]


def build(target, storage):
    return target.build(lp.AdamW, randn(SHAPES), torch.bfloat16, **storage)


def through_a_file(state_dict):
    torch.save(state_dict, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("via", [through_a_file, copy.deepcopy, dict])
def test_optimizers_that_load_one_dict_go_their_own_ways(target, storage, via):
    source, first, second = (build(target, storage) for _ in range(3))
    state_dict, before = via(train(source, 3).state_dict()), snapshot(source)
    for opt in (first, second):
        opt.load_state_dict(state_dict)
    train(first, 2, 7)
    assert_same(source, before)
    assert_same(second, before, ["state"])
    first.load_state_dict(state_dict)
    assert_same(first, before, ["state"])
    train(source, 2, 9)
    for state in state_dict["state"].values():
        for tensor in state.values():
            tensor.zero_()
    for opt in (first, second):
        assert_same(opt, before, ["state"])


@pytest.mark.parametrize("storage", STORAGE, ids=str)
def test_the_memory_that_torch_load_took_is_freed_while_the_dict_still_exists(target, storage):
    if target.device != "cpu":
        pytest.skip("only on the CPU does torch.load give memory that cannot be shared")
    state_dict = through_a_file(train(build(target, storage), 1).state_dict())
    large = {key: tensor for key, tensor in state_dict["state"][0].items() if tensor.ndim}
    loaded = [weakref.ref(tensor.untyped_storage()) for tensor in large.values()]
    (opt := build(target, storage)).load_state_dict(state_dict)
    assert loaded and all(storage() is None for storage in loaded)
    own = stored(opt.state[params_of(opt)[0]])
    assert all(torch._C._is_cow_tensor(own[key]) for key in large)

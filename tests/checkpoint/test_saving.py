"""Whatever saves also loads."""

import copy
import random
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from schedulefree import ScheduleFreeWrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import DATA, Target, assert_same, error, params_of, randn, step, train, weights
from .test_resume import both_ways, net, through_safetensors, through_torch_save

CPU = Target("torch", "cpu")


def through_convert(source, opt, folder):
    lp.save(source, folder / "a")
    lp.convert(folder / "a", folder / "b.pt", "fp16", force=True)
    opt.load_state_dict(torch.load(folder / "b.pt"))


@pytest.mark.parametrize("transfer", [through_torch_save, through_safetensors, through_convert])
def test_a_wrappers_entries_come_back(transfer, tmp_path):
    source, opt = (lp.AdamW(net().half().parameters(), moment_dtype="fp16") for _ in "ab")
    stepped, unstepped = params_of(source)[:2]
    step(source, [torch.ones(3, 3), *[None] * 5])
    entries = {
        "slow_buffer": torch.rand(3, 3),
        "mask": torch.rand(3, 3) > 0.5,
        "grad_scale": torch.tensor(0.1, dtype=torch.float64),
        "weight_slow": torch.ones(3, 3),
        "momentum_scale": 2.0,
        "counter": 7,
        "momentum": 0.1,
        "history": [1.5, torch.ones(2)],
    }
    source.state[stepped].update(entries)
    source.state[unstepped]["z"] = torch.ones(3)
    source.state["total"] = 12
    params_of(opt)[0].data.copy_(stepped)
    transfer(source, opt, tmp_path)
    states = [opt.state[p] for p in params_of(opt)]
    torch.testing.assert_close({key: states[0][key] for key in entries}, entries, rtol=0, atol=0)
    assert states[0]["slow_buffer"] is not entries["slow_buffer"]
    assert (states[1]["z"].tolist(), opt.state["total"]) == ([1, 1, 1], 12)
    assert torch.equal(weights(train(opt, 2)), weights(train(source, 2)))
    assert lp.to_torch_state_dict(opt)["state"][0]["counter"] == 7


@both_ways
def test_a_run_under_the_schedule_free_wrapper_resumes(transfer, tmp_path):
    def wrapped(tensors):
        opt = ScheduleFreeWrapper(CPU.build(lp.RMSprop, tensors, moment_dtype="fp16"))
        opt.train()
        return opt

    first = train(wrapped(randn([(4, 5)])), 3)
    second = wrapped(params_of(first))
    transfer(first.base, second.base, tmp_path)
    assert torch.equal(weights(train(first, 3, first=4)), weights(train(second, 3, first=4)))


@both_ways
@pytest.mark.parametrize("key", ["momentum2", "moment3", "moment2_sqrt", "ema_scale", "steps"])
def test_a_wrappers_key_that_resembles_ours_comes_back(transfer, key, tmp_path):
    source, opt = (lp.AdamW(net().parameters(), moment_dtype="fp16") for _ in "ab")
    value = train(source, 1).state[params_of(source)[0]][key] = torch.tensor(0.1).double()
    source.state["lookahead"] = {"step": 3}
    transfer(train(source, 1), opt, tmp_path)
    assert torch.equal(opt.state[params_of(opt)[0]][key], value)
    assert opt.state["lookahead"] == {"step": 3}


@every_optimizer
@pytest.mark.parametrize("moment_dtype", [None, "fp16"])
def test_the_stock_class_never_restarts_from_our_state_dict(case, moment_dtype):
    opt = train(case.build(CPU, moment_dtype=moment_dtype), 2)
    stock = case.build_stock(params_of(opt), **case.options)
    with pytest.raises((KeyError, AttributeError, TypeError, RuntimeError)):
        stock.load_state_dict(copy.deepcopy(opt.state_dict()))
        train(stock, 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
def test_sgd_resumes_from_a_distributed_folder(flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    models = net(), net()
    source, opt = (lp.SGD(each.parameters(), momentum=0.9, moment_dtype="fp16") for each in models)
    train(source, 2).zero_grad()
    saved = get_optimizer_state_dict(models[0], source, options=options)
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    template = get_optimizer_state_dict(models[1], opt, options=options)
    dcp.load(template, checkpoint_id=tmp_path, no_dist=True)
    set_optimizer_state_dict(models[1], opt, template, options=options)
    assert_same(opt, source, ["state"])


@both_ways
@pytest.mark.parametrize("edit", [lambda ps: ps[2:], lambda ps: ps[::-1]], ids=["cut", "reversed"])
def test_names_stay_with_their_parameters_when_a_group_is_edited(transfer, edit, tmp_path):
    model, new_model = net(), net()
    source = train(lp.AdamW(model.named_parameters(), moment_dtype="fp16"), 2)
    source.param_groups[0]["params"] = edit(params_of(source))
    opt = lp.AdamW(named := edit(list(new_model.named_parameters())))
    assert source.state_dict()["param_groups"][0]["param_names"] == [name for name, _ in named]
    transfer(source, opt, tmp_path)
    assert_same(opt, source, ["state"])


@both_ways
def test_a_named_group_whose_parameters_became_one_flat_one(transfer, tmp_path):
    source, opt = (lp.AdamW(net().named_parameters(), moment_dtype="fp16") for _ in "ab")
    for each in (source, opt):
        each.param_groups[0]["params"] = [torch.ones(32, requires_grad=True)]
    transfer(train(source, 2), opt, tmp_path)
    assert_same(opt, source, ["state"])
    stock = torch.optim.AdamW(net().named_parameters())
    stock.param_groups[0]["params"] = [torch.ones(32, requires_grad=True)]
    opt.load_state_dict(train(stock, 3).state_dict())
    assert opt.state[params_of(opt)[0]]["step"] == 3


def test_saving_while_another_thread_steps_writes_whole_steps(tmp_path):
    def build():
        opt = lp.SGD([torch.zeros(200_000, requires_grad=True) for _ in "ab"], momentum=1)
        step(opt, [torch.ones(200_000)] * 2)
        return opt

    opt, loaded = build(), build()
    saver = threading.Thread(target=lambda: [lp.save(opt, tmp_path / str(n)) for n in range(6)])
    saver.start()
    while saver.is_alive():
        opt.step()
    for number in range(6):
        lp.load(loaded, tmp_path / str(number))
        first, second = loaded.state.values()
        assert (torch.cat([first["moment1"], second["moment1"]]) == first["step"]).all()


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("cls", [lp.SGD, lp.AdamW])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_editing_settings_between_get_and_set_is_no_partial_load(cls, momentum, steps):
    model = net()
    opt = train(cls(model.parameters(), **{"momentum": momentum} if cls is lp.SGD else {}), steps)
    opt.zero_grad()
    saved = get_optimizer_state_dict(model, opt)
    saved["param_groups"][0]["lr"] = 0.5
    set_optimizer_state_dict(model, opt, saved)
    assert opt.param_groups[0]["lr"] == 0.5


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_released_state_dict_in_a_distributed_folder_fills_ours(tmp_path):
    saved = torch.load(DATA / "format_1" / "released" / "AdamW.pt")
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    released = torch.load(DATA / "format_1" / "released" / "AdamW.pickle", weights_only=False)
    opt = train(copy.deepcopy(released), 1)
    dcp.load(template := opt.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    opt.load_state_dict(template)
    assert_same(opt, released, ["state"])


def random_change(opt, case, chance, folder):
    group, p = chance.choice(opt.param_groups), chance.choice(params_of(opt))
    state, kind = opt.state[p], chance.randrange(9)
    viewed = [key for key in case.moment_keys if key in state]
    if kind == 0:
        group["moment_dtype"] = chance.choice(["int4", "int8", "fp16", "bf16", "fp32", None])
    elif kind == 1:
        group["second_moment"] = chance.choice(["root", "linear", None])
        group["extra_weight_bits"] = chance.choice([0, 8, 16])
    elif kind == 2:
        for key in group.keys() & {"amsgrad", "centered"}:
            group[key] = not group[key]
    elif kind == 3 and viewed:
        state[chance.choice(viewed)].mul_(chance.choice([0, 1, 2]))
    elif kind == 4:
        for value in state.values():
            value.zero_()
    elif kind == 5:
        saved = opt.state_dict()
        for key in chance.sample(
            list(saved["scale_snapshot"]), min(1, len(saved["scale_snapshot"]))
        ):
            saved[key] *= 0.75
        opt.load_state_dict(saved)
    elif kind == 6:
        to, name = (
            chance.choice(["int4", "int8", "fp16", "bf16", "fp32"]),
            chance.choice(["c.pt", "c"]),
        )
        lp.convert(opt.state_dict(), folder / name, to, force=True)
        lp.load(opt, folder / name) if name == "c" else opt.load_state_dict(
            torch.load(folder / name)
        )
    else:
        grads = randn([p.shape for p in params_of(opt)], chance.randrange(99))
        step(opt, [grad if chance.random() < 0.8 else None for grad in grads])


@every_optimizer
def test_after_any_changes_the_dict_and_the_file_load_to_the_same_moments(case, tmp_path):
    def build():
        tensors = [*CPU.params(randn([(32, 128)])), *CPU.params(randn([(3, 2)]), torch.bfloat16)]
        groups = [{"params": [p]} for p in tensors]
        return case.cls(groups, **case.options, backend="torch")

    chance, opt, compared = random.Random(case.name), build(), 0
    for number in range(40):
        random_change(opt, case, chance, tmp_path)
        through_torch_save(opt, from_dict := build(), tmp_path)
        through_safetensors(opt, from_file := build(), tmp_path)
        for p, q, r in zip(*map(params_of, (opt, from_dict, from_file)), strict=True):
            if not any(key in opt.state[p] for key in case.moment_keys):
                continue
            compared += 1
            torch.testing.assert_close(from_dict.moments(q), from_file.moments(r), rtol=0, atol=0)
            for name, moment in opt.moments(p).items():
                assert not moment.any() or error(from_dict.moments(q)[name], moment) < 0.05, number
    assert compared > 20

"""torch.distributed.checkpoint: resuming, resharding, and loading across formats."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import lowprec_optim as lp

from ..family import BY_NAME, ELEMENTWISE
from ..helpers import error, flat, params_of
from .ranks import on_ranks
from .sharding import (
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    checkpoint,
    everything,
    fit,
    install,
    load_folder,
    moments,
    pair,
    plain_model,
    save_folder,
    sharded_model,
    state,
    weights,
)

FULL = {"full_state_dict": True}
BROADCAST = {**FULL, "broadcast_from_rank0": True}
FORMATS = {
    "stock": None,
    "fp32": {"moment_dtype": "fp32"},
    "bf16": {"moment_dtype": "bf16"},
    "fp16": {},
    "linear": {"second_moment": "linear"},
    "amsgrad": {"amsgrad": True},
    "unset": {"moment_dtype": None},
}


def assert_resumes(model, opt, new_model, new):
    assert_identical(everything(new), everything(opt))
    assert_identical(everything(fit(new_model, new, 3, 4)), everything(fit(model, opt, 3, 4)))


@pytest.mark.parametrize("flatten", [False, True])
@on_ranks(2)
def test_resume(tmp_path, flatten):
    model, opt = pair(steps=3, lr=0.02)
    save_folder(model, opt, tmp_path, flatten_optimizer_state_dict=flatten)
    new_model, new = pair()
    load_folder(new_model, new, tmp_path, flatten_optimizer_state_dict=flatten)
    assert_resumes(model, opt, new_model, new)


@pytest.mark.parametrize("name", [case.name for case in ELEMENTWISE])
@on_ranks(2)
def test_every_optimizer_resumes_with_bf16_weights(tmp_path, name):
    case, models = BY_NAME[name], [sharded_model(torch.bfloat16) for _ in range(2)]
    options = {"moment_dtype": "fp16", "extra_weight_bits": 8, "backend": "torch", **case.options}
    opt, new = (case.cls(model.parameters(), **options) for model in models)
    save_folder(models[0], fit(models[0], opt, 3), tmp_path)
    before = weights(new)
    checkpoint(models[1], new)
    assert_identical(weights(new), before)
    load_folder(models[1], new, tmp_path)
    assert_resumes(models[0], opt, models[1], new)


@on_ranks(2)
def test_async_save_holds_the_state_of_its_call(tmp_path):
    model, opt = pair(steps=3)
    saved = everything(opt)
    group = dist.new_group(backend="gloo")
    future = dcp.async_save(checkpoint(model, opt), checkpoint_id=tmp_path, process_group=group)
    fit(model, opt, 3, 4)
    future.result()
    new_model, new = pair()
    load_folder(new_model, new, tmp_path)
    assert_identical(everything(new), saved)
    assert_identical(everything(fit(new_model, new, 3, 4)), everything(opt))


@on_ranks(2)
def test_two_ranks_to_one_and_back(tmp_path):
    model, opt = pair(steps=3)
    save_folder(model, opt, tmp_path / "two")
    single_model, single = pair(plain_model)
    load_folder(single_model, single, tmp_path / "two", alone=True)
    assert_identical(everything(single), everything(opt))
    fit(single_model, single, 2, batch=0)
    if dist.get_rank() == 0:
        save_folder(single_model, single, tmp_path / "one", alone=True)
    dist.barrier()
    load_folder(model, opt, tmp_path / "one")
    assert_identical(everything(opt), everything(single))


def full_checkpoint(model, opt, options):
    saved = checkpoint(model, opt, full_state_dict=True, cpu_offload=options is BROADCAST)
    return copy.deepcopy(saved)


@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks(2)
def test_full_state_dicts(broadcast):
    options = BROADCAST if broadcast else FULL
    (model, opt), (new_model, new) = pair(steps=3, lr=0.02), pair()
    saved = full_checkpoint(model, opt, options)
    assert bool(saved["optimizer"]) == (not broadcast or dist.get_rank() == 0)
    install(new_model, new, saved, **options)
    assert_resumes(model, opt, new_model, new)


def in_format(name, steps, make=sharded_model):
    model = make()
    if name == "stock":
        opt = torch.optim.AdamW(model.named_parameters(), lr=0.01)
    else:
        opt = adamw(model, backend="torch", **FORMATS[name])
    return model, fit(model, opt, steps)


def is_right_or_raises(load, new, expected, what):
    try:
        load()
    except (lp.CheckpointError, CheckpointException):
        return False
    except KeyError as missing:
        # torch's own refusal of a full state dict with a 0-dim tensor that the template lacks.
        assert what.endswith("full") and "moment2_max_scale" in str(missing)
        return False
    for found, wanted in zip(moments(new), expected, strict=True):
        assert found.keys() == wanted.keys(), what
        # A conversion rounds once, to bf16 at worst.
        assert all(error(found[key], wanted[key]) <= 2**-8 for key in wanted), what
    return True


def must_load(source, target, route):
    """The keys must be the same, and no buffer may be narrowed before it reaches our loader."""
    unrooted = {source, target} <= {"fp32", "bf16", "linear", "unset"}
    return source == target or (unrooted and (target in ("fp32", "unset") or route == "full"))


@pytest.mark.parametrize("source", list(FORMATS)[:-1])
@on_ranks(2)
def test_between_formats_a_load_is_right_or_raises_on_every_rank(tmp_path, source):
    model, opt = in_format(source, 2)
    save_folder(model, opt, tmp_path)
    expected = moments(opt)
    routes = {
        "strict": lambda *new: load_folder(*new, tmp_path),
        "partial": lambda *new: load_folder(*new, tmp_path, partial=True),
        "full": lambda *new: install(*new, full_checkpoint(model, opt, FULL), **FULL),
        "broadcast": lambda *new: install(
            *new, full_checkpoint(model, opt, BROADCAST), **BROADCAST
        ),
    }
    for target, (route, load) in itertools.product(list(FORMATS)[1:], routes.items()):
        new = in_format(target, 0)
        what = f"{source} to {target}, {route}"
        loaded = is_right_or_raises(lambda: load(*new), new[1], expected, what)  # noqa: B023
        assert loaded or not must_load(source, target, route), what
        assert_same_on_all_ranks(loaded)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("name", "saved_steps", "own_steps"),
    [("AdamW", 1, 0), ("AdamW", 3, 2), ("AdamW", 2, 2), ("SGD", 2, 0), ("Lion", 2, 1)],
)
@on_ranks(2)
def test_a_partial_load_of_torchs_checkpoint_raises(
    tmp_path, name, saved_steps, own_steps, flatten
):
    case, model, new_model = BY_NAME[name], sharded_model(), sharded_model()
    stock = getattr(pytest.importorskip(case.stock), name)(model.parameters(), **case.options)
    options = {"flatten_optimizer_state_dict": flatten}
    save_folder(model, fit(model, stock, saved_steps), tmp_path, **options)
    own = case.options | ({"decoupled_weight_decay": True} if name == "Lion" else {})
    new = case.cls(new_model.parameters(), moment_dtype="fp16", backend="torch", **own)
    fit(new_model, new, own_steps)
    error, message = lp.CheckpointError, r"partial load.*convert"
    if name == "SGD" and not flatten:  # dcp.load itself stops at the empty dict under torch's key.
        error, message = dcp.CheckpointException, "momentum_buffer"
    with pytest.raises(error, match=message):
        load_folder(new_model, new, tmp_path, partial=True, **options)


@on_ranks(2)
def test_a_template_may_be_edited_or_left_alone(tmp_path):
    model, opt = pair(steps=2)
    before, saved = state(opt), checkpoint(model, opt)
    saved["optimizer"]["param_groups"][0].update(lr=0.5, weight_decay=0.25)
    install(model, opt, saved)
    dcp.save({"model": saved["model"]}, checkpoint_id=tmp_path)
    load_folder(model, opt, tmp_path, partial=True)
    assert opt.param_groups[0]["lr"] == 0.5
    assert_identical(state(opt), before)


@on_ranks(2)
def test_a_partial_load_may_lack_a_parameter_that_never_had_a_gradient(tmp_path):
    (model, opt), (new_model, new) = pair(steps=3), pair()
    opt.reset_state(params_of(opt)[0])
    save_folder(model, opt, tmp_path)
    load_folder(new_model, new, tmp_path, partial=True)
    assert_identical(state(new)[1:], state(opt)[1:])
    assert not flat(moments(new)[0].values()).any()


@on_ranks(2)
def test_names_follow_their_parameters_into_another_order():
    (model, opt), new_model = pair(steps=2), sharded_model()
    new = lp.AdamW(list(new_model.parameters())[::-1], moment_dtype="fp16")
    install(new_model, new, checkpoint(model, opt))
    assert_identical(state(new)[::-1], state(opt))
    assert new.param_groups[0]["param_names"][::-1] == opt.param_groups[0]["param_names"]

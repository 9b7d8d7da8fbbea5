"""Ours in the place of bitsandbytes' and torchao's optimizers, in the launcher and in Trainer."""

import inspect
import pickle

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim

import lowprec_optim as lp
from lowprec_optim.integrations.launcher import peers

from ..helpers import error, params_of, randn, train, weights
from ..integrations.test_hf import enabled, finish, trainer
from ..integrations.test_launcher import RUN, launch
from ..integrations.test_stand_ins import warnings_of  # noqa: F401

STAND_INS = {
    f"{library}.{cls.__name__}": cls
    for library in peers.LIBRARIES
    for cls in peers.stand_ins_of(library)
}


@pytest.fixture(autouse=True)
def no_variable(warnings_of, monkeypatch):  # noqa: F811
    monkeypatch.delenv("LOWPREC_MOMENT_DTYPE")
    with torch.compiler.set_stance("force_eager"):
        yield
    bnb.optim.GlobalOptimManager.get_instance().initialize()


def params(shape=(8, 8)):
    return [tensor.requires_grad_() for tensor in randn([shape])]


def arguments_for(cls):
    own = {"optim_bits": 8} if not cls.__name__.endswith(("8bit", "4bit")) else {}
    return own | ({"momentum": 0.8} if "SGD" in cls.__name__ else {})


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5}], ids=["defaults", "decay"])
@pytest.mark.parametrize("name", STAND_INS)
def test_the_algorithm_is_theirs(name, options, monkeypatch):
    """Both libraries keep a tensor this small in fp32."""
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "fp32")
    cls = STAND_INS[name]
    ours, theirs = (c(params(), 0.01, **arguments_for(cls), **options) for c in (cls, cls.stock))
    start = weights(ours)
    assert isinstance(ours, cls.ours)
    assert error(weights(train(ours, 10)) - start, weights(train(theirs, 10)) - start) < 1e-4
    assert inspect.signature(cls) == inspect.signature(cls.stock)


@pytest.mark.parametrize("name", STAND_INS)
def test_the_state_is_as_small_and_is_pickled(name):
    cls = STAND_INS[name]
    opt = train(cls(params((64, 128)), 0.01, **arguments_for(cls)), 2)
    expected = "int4" if "4bit" in name else "int8"
    assert expected in {row["dtype"] for row in lp.inspect(opt).to_records()}
    twin = pickle.loads(pickle.dumps(opt))
    assert torch.equal(weights(train(twin, 2)), weights(train(opt, 2)))


def test_32_bit_optimizers_stay_without_a_word(warnings_of):  # noqa: F811
    opt = train(STAND_INS["bitsandbytes.AdamW"](params()), 2)
    assert torch.equal(weights(opt), weights(train(bnb.optim.AdamW(params()), 2)))
    assert (isinstance(opt, bnb.optim.AdamW), warnings_of()) == (True, [])


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD8bit", {"momentum": 0.9, "nesterov": True}), ("RMSprop8bit", {"momentum": 0.5})],
)
def test_arguments_that_they_ignore_leave_their_class(name, options, warnings_of):  # noqa: F811
    cls = STAND_INS[f"bitsandbytes.{name}"]
    ours, theirs = (train(each(params(), 0.01, **options), 3) for each in (cls, cls.stock))
    assert torch.equal(weights(ours), weights(theirs))
    assert f"because of {list(options)[-1]}=" in warnings_of()[0]


def test_an_override_of_the_mathematics_leaves_their_class(warnings_of):  # noqa: F811
    cls, manager = STAND_INS["bitsandbytes.Adam8bit"], bnb.optim.GlobalOptimManager.get_instance()
    manager.override_config(tensors := params(), "optim_bits", 32)
    assert isinstance(cls(tensors), lp.Adam)
    manager.override_config(tensors, "lr", 0.5)
    assert isinstance(cls(tensors), bnb.optim.Adam8bit)
    assert "override of lr" in warnings_of()[0]


def test_an_override_after_the_constructor_is_not_ignored_in_silence(warnings_of):  # noqa: F811
    opt = STAND_INS["bitsandbytes.Adam8bit"](tensors := params())
    opt.mng.override_config(params(), "lr", 0.5)  # It is not this optimizer's.
    opt.mng.override_config(tensors, "optim_bits", 32)
    before = weights(train(opt, 2))
    (warning,) = warnings_of()
    assert "optim_bits=32 is ignored" in warning
    opt.mng.override_config(tensors, "lr", 0.5)
    with pytest.raises(RuntimeError, match="override of lr"):
        train(opt, 1)
    assert torch.equal(weights(opt), before)


@pytest.mark.parametrize("name", [name for name in STAND_INS if name.startswith("bitsandbytes")])
def test_each_public_member_works_or_is_refused_by_name(name):
    cls = STAND_INS[name]
    ours, theirs = (train(c(params(), 0.01, **arguments_for(cls)), 1) for c in (cls, cls.stock))
    for member in (each for each in dir(theirs) if not each.startswith("_")):
        if not hasattr(ours, member):
            with pytest.raises(AttributeError, match=f"bitsandbytes' {member} "):
                getattr(ours, member)
    for opt in (ours, theirs):
        opt.to_gpu(), opt.check_overrides(), opt.prefetch_state(params_of(opt)[0])
    assert ours.mng is theirs.mng and not hasattr(ours, "absent")


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW"], ids=["replaced", "kept"])
def test_move_to_device_and_betas_as_text(name):
    cls = STAND_INS[f"bitsandbytes.{name}"]
    first, second = train(cls(params(), betas="(0.8, 0.9)"), 2), cls(params())
    second.load_state_dict(first.state_dict(), move_to_device=False)
    second.load_state_dict(state_dict=first.state_dict(), move_to_device=True)
    assert tuple(second.param_groups[0]["betas"]) == (0.8, 0.9)
    assert int(train(second, 1).state[params_of(second)[0]]["step"]) == 3


def test_a_subclass_that_changes_their_update_keeps_their_class(warnings_of):  # noqa: F811
    class Frozen(STAND_INS["bitsandbytes.AdamW8bit"]):
        def update_step(self, *_):
            pass

    class Early(STAND_INS["bitsandbytes.AdamW8bit"]):
        @torch.no_grad()
        def prepare(self):
            self.init_state(self.param_groups[0], params_of(self)[0], 0, 0)

    assert torch.equal(params_of(train(Frozen(params()), 2))[0], params()[0])
    (opt := Early(params())).prepare()
    assert "state1" in opt.state[params_of(opt)[0]]
    first, second = warnings_of()
    assert "Frozen's use of update_step" in first and "Early's use of init_state" in second


@pytest.mark.parametrize("replace", ["none", "bitsandbytes"])
def test_the_launcher_audits_what_it_leaves_to_bitsandbytes(replace, tmp_path):
    code = """
        import bitsandbytes as bnb, torch
        p = torch.ones(64, 128, requires_grad=True)
        opts = bnb.optim.AdamW8bit([p]), bnb.optim.AdamW([p])
        for opt in opts * 4:
            p.grad = torch.randn(64, 128)
            opt.step()
    """
    result = launch(tmp_path, code, *RUN, "--audit", "--replace", replace, "scripts/train.py")
    expected = 2 if replace == "none" else 1
    assert result.stdout.count("present error of bitsandbytes") == expected, result.stderr


def test_torchaos_way_to_set_the_learning_rate():
    def run(cls):
        opt = train(cls([{"params": params()}, {"params": params()}]), 1)
        opt.param_groups[0]["lr"].fill_(0.1)
        return weights(train(opt, 2))

    expected = run(torchao.optim.AdamW8bit)
    torch.testing.assert_close(run(STAND_INS["torchao.AdamW8bit"]), expected, rtol=0, atol=1e-3)


def test_the_launcher_replaces_them_only_when_asked(tmp_path):
    code = """
        import bitsandbytes as bnb, torch
        from torchao.optim.adam import AdamW8bit
        import lowprec_optim as lp
        p = torch.ones(64, 128, requires_grad=True)
        p.sum().backward()
        classes = bnb.optim.PagedAdamW8bit, AdamW8bit, torch.optim.AdamW
        print(*(issubclass(cls, lp.AdamW) for cls in classes))
        classes[0]([p]).step()
    """
    result = launch(tmp_path, code, *RUN, "--replace", "bitsandbytes,torchao", "scripts/train.py")
    assert result.stdout == "True True False\n", result.stderr
    assert "replaced bitsandbytes.optim.PagedAdamW8bit: moments in int8" in result.stderr
    result = launch(tmp_path, code, *RUN, "scripts/train.py")
    assert result.stdout == "False False True\n", result.stderr
    assert "not replaced: bitsandbytes.optim.PagedAdamW8bit" in result.stderr


@pytest.mark.parametrize(
    ("optim", "optim_args"),
    [
        ("adamw_8bit", None),
        ("adamw_torch_8bit", None),
        ("lion_8bit", None),
        ("rmsprop_bnb", None),
        ("ademamix_8bit", "beta3=0.99,alpha=3,t_alpha=4,t_beta3=4"),
        ("schedule_free_adamw", "weight_lr_power=1,r=0.5"),
    ],
)
def test_trainers_names_mean_the_same_algorithm(tmp_path, optim, optim_args):
    settings = {"optim": optim, "optim_args": optim_args, "save_strategy": "no", "warmup_steps": 2}
    start = weights(trainer(tmp_path).create_optimizer())
    theirs = finish(trainer(tmp_path, settings))
    ours = finish(enabled(tmp_path, settings, moment_dtype="fp32"))
    if optim == "schedule_free_adamw":
        theirs.eval()  # Trainer leaves this to its user, and lp.hf does it.
    assert error(weights(ours) - start, weights(theirs) - start) < 1e-3


def test_trainer_resumes_from_bitsandbytes(tmp_path):
    settings = {"optim": "adamw_bnb_8bit"}
    start = weights(trainer(tmp_path).create_optimizer())
    expected = weights(finish(trainer(tmp_path, settings))) - start
    ours = finish(enabled(tmp_path / "ours", settings), tmp_path / "checkpoint-3")
    assert error(weights(ours) - start, expected) < 2e-3

"""The classes of `lowprec-optim run` do what torch's do, where ours alone would not."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer

import lowprec_optim as lp
from lowprec_optim.integrations.launcher import reporting, stand_ins

from ..helpers import params_of, randn, step, train

SPARSE = [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"initial_accumulator_value": 0.1})]


@pytest.fixture(autouse=True)
def warnings_of(monkeypatch, capsys):
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "fp16")
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")
    monkeypatch.setattr(reporting, "_logs", {})
    yield lambda: capsys.readouterr().err.splitlines()
    for each in reporting._logs.values():
        each.finish.cancel()


def both(name):
    return stand_ins.OF_TORCH[name], getattr(torch.optim, name)


def params(dtype=torch.float32):
    return [t.to(dtype).requires_grad_() for t in randn([(6, 4), (3, 2)])]


def assert_equal(opt, stock, tolerance=0):
    torch.testing.assert_close(params_of(opt), params_of(stock), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", stand_ins.OF_TORCH)
def test_a_stand_in_is_our_class_with_torchs_arguments(name, warnings_of):
    cls, stock = both(name)
    opt, calls = cls(iter(params()), 0.01), []
    direct = train(getattr(lp, name)(params(), 0.01), 3)
    opt.register_step_post_hook(lambda *_: calls.append(1))
    assert_equal(train(opt, 3), direct)
    assert (type(opt), len(calls), warnings_of()) == (cls, 3, [])
    assert inspect.signature(stock).parameters.keys() <= inspect.signature(cls).parameters.keys()
    assert isinstance(opt, stand_ins.Adam) == issubclass(stock, torch.optim.Adam)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"])
def test_complex_parameters_stay_ours(name, warnings_of):
    opt, stock = (train(cls(params(torch.complex64), lr=0.01), 3) for cls in both(name))
    assert_equal(opt, stock, tolerance=1e-4)
    assert isinstance(opt, getattr(lp, name)) and not warnings_of()


def test_sparse_weights_get_torchs_class_and_one_warning(warnings_of):
    def sparse_step(opt):
        step(opt, [torch.eye(3).to_sparse()])
        return opt

    cls, stock = both("SGD")
    train(cls(params()), 1)  # torch then wraps this class's `step`.
    weights = (torch.eye(3).to_sparse().requires_grad_() for _ in "abc")
    opts = [each([{"params": iter([next(weights)])}]) for each in (cls, cls, stock)]
    assert_equal(sparse_step(opts[0]), sparse_step(opts[2]))
    assert isinstance(opts[0], cls) and isinstance(opts[0], stock)
    assert opts[0].state_dict()["param_groups"] == opts[2].state_dict()["param_groups"]
    assert isinstance(type(opts[0])(params()), stock)
    (line,) = warnings_of()
    assert "torch.optim.SGD is not replaced, because of sparse parameters" in line


def test_torch_judges_an_argument_that_we_do_not_know():
    with pytest.raises(TypeError, match=r"SGD.__init__.. got an unexpected keyword argument 'new'"):
        stand_ins.SGD(params(), new=True)


def test_a_step_can_be_differentiated(warnings_of):
    def gradient(cls):
        start, scale = torch.ones(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
        param = start.clone()
        param.grad = scale * torch.arange(1.0, 4.0)
        cls([param], lr=0.1, differentiable=True).step()
        return torch.autograd.grad(param.sum(), scale)[0]

    assert [float(gradient(cls)) for cls in both("SGD")] == pytest.approx([-0.6, -0.6])
    assert "differentiable=True" in warnings_of()[0]


def test_capturable_is_seen_by_position_and_in_a_group():
    opts = [
        stand_ins.RMSprop(params(), 0.01, 0.99, 1e-8, 0, 0, False, True),
        stand_ins.RMSprop([{"params": params(), "capturable": True}]),
    ]
    for opt in opts:
        assert isinstance(opt, torch.optim.RMSprop) and opt.param_groups[0]["capturable"]


def test_capturable_is_seen_when_it_is_set_later(warnings_of):
    for cls in both("AdamW"):
        opt = train(cls(params()), 1)
        opt.param_groups[0]["capturable"] = True
        with pytest.raises(AssertionError, match="supported devices"):  # torch's, on a CPU.
            train(opt, 1)
    assert "capturable=True" in warnings_of()[0]


def sparse_steps(opt, count, first=1):
    for number in range(first, first + count):
        table, other = randn([(6, 4), (3, 2)], seed=number)
        step(opt, [table.index_fill(0, torch.tensor(number % 6), 0).to_sparse(1), other])
    return opt


@pytest.mark.parametrize(("name", "options"), SPARSE)
def test_sparse_gradients_step_and_resume_as_in_torch(name, options, warnings_of, monkeypatch):
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "fp32")
    opts = [cls(params(), lr=0.1, **options) for cls in both(name)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(opt, 0.5) for opt in opts]
    for opt, scheduler in zip(opts, schedulers, strict=True):
        sparse_steps(opt, 2)
        scheduler.step()
        sparse_steps(opt, 1)
    assert_equal(*opts, tolerance=1e-6)
    saved = [copy.deepcopy(opt.state_dict()) for opt in opts]
    saved[1]["param_groups"][0]["lowprec_fallback"] = True  # As the launcher of 0.2 saved it.
    sparse_steps(opts[1], 2, 4)
    for state_dict in saved:
        resumed = both(name)[0]([p.detach().clone().requires_grad_() for p in params_of(opts[0])])
        resumed.load_state_dict(state_dict)
        assert_equal(sparse_steps(resumed, 2, 4), opts[1], tolerance=1e-6)
        assert isinstance(resumed, getattr(lp, name))
    assert isinstance(opts[0], getattr(lp, name)) and not warnings_of()


def test_a_script_that_asks_for_our_clipping_keeps_it():
    opt = stand_ins.AdamW(params(), max_grad_norm=0.5)
    with pytest.raises(ValueError, match="does not support capturable"):
        opt.add_param_group({"params": params(), "capturable": True})
    assert isinstance(opt, lp.AdamW)


def test_lightning_wraps_an_optimizer_that_fell_back():
    opt = stand_ins.AdamW(params(), differentiable=True)
    wrapper = LightningOptimizer(opt)
    assert (wrapper.optimizer, type(wrapper).step) == (opt, LightningOptimizer.step)
    assert isinstance(wrapper, torch.optim.AdamW) and not isinstance(wrapper, lp.AdamW)


def test_adagrad_shares_its_state(warnings_of):
    opt = stand_ins.Adagrad(params())
    opt.share_memory()
    assert [state["sum"].is_shared() for state in train(opt, 1).state.values()] == [True, True]
    assert "share_memory()" in warnings_of()[0]


def test_a_later_fallback_keeps_the_state():
    opts = [train(cls(params(), lr=0.1), 5) for cls in both("AdamW")]
    for opt in opts:
        opt.add_param_group({"params": iter(params()), "differentiable": True})
        train(opt, 3, first=6)
    assert_equal(*opts, tolerance=1e-3)
    assert isinstance(opts[0], torch.optim.AdamW)
    assert [float(state["step"]) for state in opts[0].state.values()] == [8, 8, 3, 3]


def test_a_scripts_subclass_falls_back_too():
    class Last(torch.optim.Optimizer):
        def step(self):
            raise NotImplementedError

    def halving(base):
        class Halving(base, Last):
            def __init__(self, params):
                super().__init__(params, lr=0.1)
                self.factor = 0.5

            def step(self):
                self.param_groups[0]["lr"] *= self.factor
                super().step()

        return Halving

    classes = list(map(halving, both("AdamW")))
    opts = [train(cls([{"params": params(), "differentiable": True}]), 3) for cls in classes]
    assert_equal(*opts)
    assert isinstance(opts[0], classes[0])
    assert isinstance(classes[0](params()), lp.AdamW)


def test_a_subclass_that_needs_torchs_internals_gets_them(warnings_of):
    def centering(base):
        class Centering(base):
            def _init_group(self, group, *lists):
                for param in group["params"]:
                    param.grad -= param.grad.mean()
                return super()._init_group(group, *lists)

        return Centering

    assert_equal(*(train(centering(cls)(params()), 3) for cls in both("Adam")))
    assert "Centering's use of _init_group" in warnings_of()[0]


@pytest.mark.parametrize("falls_back", [False, True])
def test_whole_optimizers_are_pickled(falls_back):
    opt = train(stand_ins.AdamW([{"params": params(), "differentiable": falls_back}]), 2)
    twin = pickle.loads(pickle.dumps(opt))
    assert type(twin) is type(opt)
    assert_equal(train(twin, 2), train(opt, 2))


def test_torchs_own_pickle_loads_under_the_name_of_a_stand_in():
    class Renaming(pickle.Unpickler):
        def find_class(self, module, name):
            return stand_ins.AdamW if name == "AdamW" else super().find_class(module, name)

    stock = train(torch.optim.AdamW(params()), 2)
    loaded = Renaming(io.BytesIO(pickle.dumps(stock))).load()
    assert_equal(train(loaded, 2), train(stock, 2))

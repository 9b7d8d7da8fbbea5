"""Hugging Face's Trainer."""

import re

import pytest
import torch
import transformers

import lowprec_optim as lp

from ..helpers import assert_same, error, flat, params_of, run_python, weights

SETTINGS = {
    "learning_rate": 3e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.3,
}


def arguments(folder, **settings):
    own = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(folder, **own | quiet | SETTINGS | settings)


def llama(**sizes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **{"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24} | sizes,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_bias=True,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def trainer(folder, settings=None, kind=transformers.Trainer, **options):
    """With Trainer's own optimizer, if there are no options."""
    model, args = llama(), arguments(folder, **settings or {})
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    return kind(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))],
        optimizer_cls_and_kwargs=lp.hf.optimizer(args, **options) if options else None,
    )


def enabled(folder, settings=None, kind=transformers.Trainer, **options):
    lp.hf.enable(run := trainer(folder, settings, kind), **options)
    return run


def finish(run, checkpoint=None):
    run.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return run.optimizer.optimizer


def trained(folder, checkpoint=None, **options):
    return finish(trainer(folder, **options), checkpoint)


def logged_norms(run):
    return [row["grad_norm"] for row in run.state.log_history if "grad_norm" in row]


def test_the_groups_are_trainers_own_and_have_names(tmp_path):
    stock, ours = trainer(tmp_path), trainer(tmp_path, moment_dtype="fp16")
    names = {param: name for name, param in stock.model.named_parameters()}
    groups = [run.create_optimizer().param_groups for run in (stock, ours)]
    for expected, group in zip(*groups, strict=True):
        assert group["param_names"] == [names[param] for param in expected["params"]]
        for key in ("lr", "betas", "eps", "weight_decay"):
            assert group[key] == expected[key]
    assert "model.norm.weight" in groups[1][1]["param_names"]


def test_arguments_are_read_late_and_options_beat_them(tmp_path):
    run = trainer(tmp_path, weight_decay=0.5, amsgrad=True)
    run.args.learning_rate = 0.25
    groups = run.create_optimizer().param_groups
    found = [(group["lr"], group["weight_decay"], group["amsgrad"]) for group in groups]
    assert found == [(0.25, 0.5, True), (0.25, 0.0, True)]


def test_resume_is_exact(tmp_path):
    opt = trained(tmp_path / "a", moment_dtype="fp16")
    resumed = trained(tmp_path / "b", tmp_path / "a" / "checkpoint-3", moment_dtype="fp16")
    assert_same(resumed, opt)
    assert {state["moment1"].dtype for state in resumed.state.values()} == {torch.float16}
    saved = torch.load(tmp_path / "b" / "checkpoint-6" / "optimizer.pt", weights_only=True)
    assert "model.embed_tokens.weight_moment1_0.SCALE_VALUE" in saved


def test_it_trains_like_trainers_adamw_and_takes_over_its_checkpoint(tmp_path):
    start = weights(trainer(tmp_path).create_optimizer())
    expected = weights(trained(tmp_path / "stock")) - start
    for checkpoint in (None, tmp_path / "stock" / "checkpoint-3"):
        opt = trained(tmp_path / "ours", checkpoint, moment_dtype="fp16")
        assert error(weights(opt) - start, expected) < 2e-3


def test_the_way_back_to_torch(tmp_path):
    start = weights(trainer(tmp_path).create_optimizer())
    expected = weights(trained(tmp_path, moment_dtype="fp16")) - start
    folder = tmp_path / "checkpoint-3"
    lp.convert(folder, folder / "optimizer.pt", "torch", force=True)
    stock = trained(tmp_path / "stock", folder)
    assert type(stock) is torch.optim.AdamW
    assert error(weights(stock) - start, expected) < 2e-3


@pytest.mark.filterwarnings("ignore:As in Trainer")
@pytest.mark.parametrize(
    ("optim", "optim_args"),
    [
        ("adamw_torch", None),
        ("adafactor", None),
        ("adagrad", "lr_decay=0.1,eps=1e-4"),
        ("sgd", "momentum=0.8, nesterov=yes, weight_decay=0.01"),
        ("rmsprop", "alpha=0.9,momentum=0.5,eps=1e-4,centered=true"),
    ],
)
def test_it_takes_the_steps_of_the_optimizer_that_args_name(tmp_path, optim, optim_args):
    settings = {"optim": optim, "optim_args": optim_args, "save_strategy": "no"}
    start = weights(trainer(tmp_path).create_optimizer())
    stock = finish(trainer(tmp_path, settings))
    ours = finish(enabled(tmp_path, settings, backend="torch"))
    assert type(ours) is getattr(lp, type(stock).__name__)
    assert error(weights(ours) - start, weights(stock) - start) < 1e-3


@pytest.mark.parametrize(
    ("settings", "options", "cls", "dtype"),
    [
        ({"optim": "adamw_8bit"}, {}, lp.AdamW, "int8"),
        ({"optim": "paged_lion_8bit"}, {}, lp.Lion, "int8"),
        ({"optim": "paged_adamw_32bit"}, {}, lp.AdamW, "fp32"),
        ({"optim": "adamw_torch_8bit", "optim_args": "block_size=64"}, {}, lp.AdamW, "int8"),
        ({"optim": "lion_8bit"}, {"moment_dtype": "bf16"}, lp.Lion, "bf16"),
        ({"optim": "lion_8bit", "optim_args": "moment_dtype=fp16"}, {}, lp.Lion, "fp16"),
        ({"optim": "adamw_torch_4bit"}, {}, lp.AdamW, "int4"),
        ({"optim": "adamw_torch_4bit"}, {"moment_dtype": "int8"}, lp.AdamW, "int8"),
        ({"optim": "adamw_8bit"}, {"cls": lp.Lion}, lp.Lion, "int8"),
        ({"optim": "grokadamw"}, {"cls": lp.Adam}, lp.Adam, None),
    ],
)
def test_a_name_chooses_the_class_and_the_format(tmp_path, settings, options, cls, dtype):
    opt = enabled(tmp_path, settings, **options).create_optimizer()
    found = opt.defaults["moment_dtype"], opt.defaults["betas"]
    assert (type(opt), *found) == (cls, dtype, (0.8, 0.95))


def test_muon_adamw_splits_trainers_groups_and_resumes_exactly(tmp_path):
    opt = trained(tmp_path, cls=lp.MuonAdamW, moment_dtype="fp16")
    found = {
        name.removeprefix("model.").removeprefix("layers.0."): (g["use_muon"], g["weight_decay"])
        for g in opt.param_groups
        for name in g["param_names"]
    }
    assert found["self_attn.q_proj.weight"] == (True, 0.3)
    assert found["embed_tokens.weight"] == (False, 0.3)
    assert found["self_attn.q_proj.bias"] == found["norm.weight"] == (False, 0.0)
    assert len(found) == len(params_of(trainer(tmp_path).create_optimizer()))
    again = enabled(tmp_path / "again", cls=lp.MuonAdamW, moment_dtype="fp16")
    assert_same(finish(again, tmp_path / "checkpoint-3"), opt)


def test_a_class_that_takes_no_decay_is_not_given_one_silently(tmp_path):
    class Plain(lp.SGD):
        def __init__(self, params, lr, moment_dtype=None):
            super().__init__(params, lr, moment_dtype=moment_dtype)

    assert type(enabled(tmp_path, {"weight_decay": 0}, cls=Plain).create_optimizer()) is Plain
    with pytest.raises(TypeError, match="weight_decay"):
        enabled(tmp_path, cls=Plain)


def test_the_variable_beats_an_8_bit_name(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "bf16")
    opt = enabled(tmp_path, {"optim": "adamw_8bit"}).create_optimizer()
    assert opt.defaults["moment_dtype"] == "bf16"


def test_every_other_name_is_refused_by_name(tmp_path):
    refused = []
    for name in transformers.training_args.OptimizerNames:
        try:
            lp.hf.optimizer(arguments(tmp_path, optim=name))
        except ValueError as problem:
            assert repr(name.value) in str(problem)
            refused.append(name.value)
    others = "galore|apollo|lomo|grok|stable|free_radam|free_sgd"
    assert refused == [n.value for n in type(name) if re.search(others, n.value)]


class Undecayed(transformers.Trainer):
    def get_decay_parameter_names(self, model):
        return [name for name in super().get_decay_parameter_names(model) if "embed" not in name]


def test_enable_respects_a_subclass_and_resumes_exactly(tmp_path):
    opt = finish(enabled(tmp_path, kind=Undecayed, moment_dtype="fp16"))
    assert "model.embed_tokens.weight" in opt.param_groups[1]["param_names"]
    again = enabled(tmp_path / "again", kind=Undecayed, moment_dtype="fp16")
    assert_same(finish(again, tmp_path / "checkpoint-3"), opt)


def test_enable_notices_a_subclass_that_makes_its_own_optimizer(tmp_path):
    class Own(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(RuntimeError, match="Own made its own SGD"):
        enabled(tmp_path, kind=Own).train()


@pytest.mark.parametrize(
    ("limit", "options"),
    [(0.1, {"clip_in_step": True}), (0, {"clip_in_step": True}), (0.1, {"max_grad_norm": 0.1})],
)
def test_clipping_in_the_step_moves_and_logs_as_trainers_does(tmp_path, limit, options):
    settings = {"optim": "sgd", "learning_rate": 0.5, "gradient_accumulation_steps": 2}
    stock = trainer(tmp_path, settings | {"max_grad_norm": limit})
    start, expected = weights(stock.create_optimizer()), weights(finish(stock))
    own = {"max_grad_norm": limit} if "clip_in_step" in options else {}
    run, seen = enabled(tmp_path, settings | own, **options), []
    run.create_optimizer().register_step_pre_hook(
        lambda opt, *_: seen.append(float(flat(p.grad for p in params_of(opt)).norm()))
    )
    assert error(weights(finish(run)) - start, expected - start) < 1e-5
    assert min(seen) > 0.2
    assert logged_norms(run) == pytest.approx(seen, rel=1e-5)
    assert logged_norms(run) == pytest.approx(logged_norms(stock), rel=1e-5)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_stepping_in_backward_changes_no_bit(tmp_path, accumulation):
    settings = {"max_grad_norm": 0, "gradient_accumulation_steps": accumulation}
    expected = finish(plain := enabled(tmp_path / "plain", settings, moment_dtype="fp16"))
    for checkpoint in (None, tmp_path / "checkpoint-3"):
        run, left = enabled(tmp_path, settings, moment_dtype="fp16", step_in_backward=True), []
        run.create_optimizer().register_step_pre_hook(
            lambda opt, *_, left=left: left.append(
                sum(type(p.grad) is torch.Tensor for p in params_of(opt))
            )
        )
        assert_same(opt := finish(run, checkpoint), expected)
        assert set(left) == {0}
        assert logged_norms(run) == pytest.approx(logged_norms(plain), rel=1e-5)
    run.model(torch.arange(4)[None]).logits.sum().backward()
    assert_same(opt, expected)


@pytest.mark.parametrize("options", [{}, {"clip_in_step": True}], ids=str)
def test_8_bit_gradients_accumulate_are_clipped_and_resume_exactly(tmp_path, options):
    def build(folder, **more):
        args = arguments(folder, gradient_accumulation_steps=4, gradient_checkpointing=True)
        model = llama(hidden_size=64, intermediate_size=96, vocab_size=64)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 8))]
        lp.hf.enable(run := transformers.Trainer(model, args, train_dataset=data), **more)
        return run

    options = options | {"moment_dtype": "int8", "grad_dtype": "int8"}
    run, dense, kinds = build(tmp_path, **options), build(tmp_path / "dense"), set()
    start = weights(run.create_optimizer())
    run.optimizer.register_step_pre_hook(
        lambda opt, *_: kinds.update(type(p.grad).__name__ for p in params_of(opt) if p.ndim == 2)
    )
    opt = finish(run)
    assert kinds == {"PackedGrad"}
    assert error(weights(opt) - start, weights(finish(dense)) - start) < 0.1
    assert logged_norms(run) == pytest.approx(logged_norms(dense), rel=0.02)
    assert min(logged_norms(run)) > run.args.max_grad_norm
    assert_same(finish(build(tmp_path / "resumed", **options), tmp_path / "checkpoint-3"), opt)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"step_in_backward": True}, "Set max_grad_norm=0"),
        ({"max_grad_norm": 0}, {"step_in_backward": True, "clip_in_step": True}, "joint norm"),
        ({"max_grad_norm": 0, "fp16": True}, {"step_in_backward": True}, "Use bf16"),
        ({"max_grad_norm": 0}, {"step_in_backward": True, "max_tensor_norm": -1}, "above 0"),
        ({}, {"max_tensor_norm": 1.0}, "needs step_in_backward"),
        ({"optim_args": "momentun=0.9"}, {}, "momentun"),
        ({"optim_args": "amsgrad"}, {}, "key=value"),
    ],
)
def test_enable_refuses_what_cannot_work_and_changes_nothing(tmp_path, settings, options, message):
    run = trainer(tmp_path)
    vars(run.args).update(settings)
    with pytest.raises(ValueError, match=message):
        lp.hf.enable(run, **options)
    assert run.optimizer_cls_and_kwargs is None


def test_the_last_enable_counts_until_there_is_an_optimizer(tmp_path):
    lp.hf.enable(run := enabled(tmp_path, clip_in_step=True), lp.Lion)
    opt = finish(run)
    assert (type(opt), opt.max_grad_norm) == (lp.Lion, None)
    with pytest.raises(ValueError, match="already has an optimizer"):
        lp.hf.enable(run)


def test_bad_input_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="moment_dtype: 'fp8'"):
        lp.hf.optimizer(arguments(tmp_path), moment_dtype="fp8")
    with pytest.raises(TypeError, match="moment_type"):
        lp.hf.optimizer(arguments(tmp_path), moment_type="fp16")
    with pytest.raises(TypeError, match="TrainingArguments, not dict"):
        lp.hf.optimizer({})
    with pytest.raises(TypeError, match="a class of lowprec_optim"):
        lp.hf.optimizer(arguments(tmp_path), torch.optim.AdamW)
    with pytest.raises(TypeError, match="Trainer, not TrainingArguments"):
        lp.hf.enable(arguments(tmp_path))


def test_importing_the_library_patches_nothing_and_leaves_transformers_alone():
    result = run_python("""
        import sys, torch
        before = dict(vars(torch.optim))
        import lowprec_optim as lp, lowprec_optim.cli.run
        print(callable(lp.hf.optimizer), "transformers" in sys.modules, vars(torch.optim) == before)
    """)
    assert result.stdout.split() == ["True", "False", "True"], result.stderr


class WithOwnGroups(transformers.Trainer):
    """As sentence-transformers does: its own rates, and a weight that is not in the model."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loss = torch.nn.Linear(1, 1)

    def compute_loss(self, *args, **kwargs):
        return self.loss(super().compute_loss(*args, **kwargs)[None]).square().sum()

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        cls, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        groups = [{"params": list(model.parameters())}, {"params": [self.loss.weight], "lr": 0.1}]
        return cls, settings | {"params": groups}


class WithOwnMethod(WithOwnGroups):
    def create_optimizer(self, model=None):
        cls, settings = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        self.optimizer = cls(settings.pop("params"), **settings)
        return self.optimizer


@pytest.mark.parametrize(
    ("kind", "build"),
    [(WithOwnGroups, enabled), (WithOwnMethod, enabled), (WithOwnGroups, trainer)],
)
def test_a_subclass_keeps_its_own_groups(tmp_path, kind, build):
    settings = {"save_strategy": "no", "weight_decay": 0.01}
    stock = trainer(tmp_path, settings, kind)
    start, expected = weights(stock.create_optimizer()), weights(finish(stock))
    opt = finish(build(tmp_path, settings, kind, moment_dtype="fp16"))
    assert (type(opt), opt.param_groups[1]["param_names"]) == (lp.AdamW, ["loss.weight"])
    assert abs(expected[-1] - start[-1]) > 0.1
    assert error(weights(opt) - start, expected - start) < 2e-3


def test_a_schedule_free_run_ends_with_the_averaged_weights(tmp_path):
    run = enabled(tmp_path, {"save_strategy": "no"}, cls=lp.AdamWScheduleFree)
    final = weights(opt := finish(run))
    opt.train()
    assert not torch.equal(weights(opt), final)
    opt.eval()
    assert error(weights(opt), final) < 1e-6

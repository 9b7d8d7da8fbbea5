"""Hugging Face's Trainer."""

import pytest
import torch
import transformers

import lowprec_optim as lp

from .helpers import assert_same, error, run_python, weights

SETTINGS = {
    "learning_rate": 3e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.3,
}


def arguments(folder):
    return transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **SETTINGS,
    )


def trainer(folder, **options):
    """With torch's AdamW, if there are no options."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_bias=True,
        tie_word_embeddings=True,
    )
    model, args = transformers.LlamaForCausalLM(config), arguments(folder)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    return transformers.Trainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))],
        optimizer_cls_and_kwargs=lp.hf.optimizer(args, **options) if options else None,
    )


def trained(folder, checkpoint=None, **options):
    run = trainer(folder, **options)
    run.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return run.optimizer.optimizer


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


def test_bad_input_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="moment_dtype: 'fp8'"):
        lp.hf.optimizer(arguments(tmp_path), moment_dtype="fp8")
    with pytest.raises(TypeError, match="moment_type"):
        lp.hf.optimizer(arguments(tmp_path), moment_type="fp16")
    with pytest.raises(TypeError, match="TrainingArguments, not dict"):
        lp.hf.optimizer({})


def test_importing_the_library_patches_nothing_and_leaves_transformers_alone():
    result = run_python("""
        import sys, torch
        before = dict(vars(torch.optim))
        import lowprec_optim as lp, lowprec_optim.cli.run
        print(callable(lp.hf.optimizer), "transformers" in sys.modules, vars(torch.optim) == before)
    """)
    assert result.stdout.split() == ["True", "False", "True"], result.stderr

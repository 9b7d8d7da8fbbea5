"""TRL's trainers, with and without peft."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import lowprec_optim as lp

from ..helpers import assert_same, error, weights
from ..integrations.test_hf import finish, llama, logged_norms

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(94))]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def model():
    return llama(vocab_size=len(WORDS), hidden_size=128, intermediate_size=128)


def texts():
    return [" ".join(WORDS[i] for i in row) + " " for row in torch.randint(2, 96, (16, 4))]


def varied(completion_ids, **_):
    return [float(len(set(ids)) + ids[0] % 3) for ids in completion_ids]


def trainer(kind, folder, lora, options=None, **settings):
    """With Trainer's own AdamW, if there are no options."""
    settings |= {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 1e-3}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 2}
    given = {"model": model(), "processing_class": tokenizer()}
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[kind]
    given["train_dataset"] = datasets.Dataset.from_dict({column: texts() for column in columns})
    if lora:
        given["peft_config"] = peft.LoraConfig(r=32, task_type="CAUSAL_LM")
    elif kind == "DPO":
        given["ref_model"] = model()
    if kind == "GRPO":
        given["reward_funcs"] = varied
        settings |= {"num_generations": 2, "max_completion_length": 4}
    run = getattr(trl, f"{kind}Trainer")(
        args=getattr(trl, f"{kind}Config")(str(folder), **settings), **given
    )
    if options is not None:
        lp.hf.enable(run, **options)
    return run


@pytest.mark.parametrize(
    ("kind", "lora"), [("SFT", False), ("SFT", True), ("DPO", False), ("DPO", True), ("GRPO", True)]
)
def test_8_bits_train_like_torch_and_resume_exactly(tmp_path, kind, lora):
    stock = trainer(kind, tmp_path / "stock", lora)
    start, expected = weights(stock.create_optimizer()), weights(finish(stock))
    options = {"clip_in_step": True}
    opt = finish(run := trainer(kind, tmp_path, lora, options, optim="paged_adamw_8bit"))
    assert error(weights(opt) - start, expected - start) < 0.05
    assert logged_norms(run) == pytest.approx(logged_norms(stock), rel=0.02)
    assert "int8" in {row["dtype"] for row in lp.inspect(opt).to_records()}
    assert all(("lora_" in name) == lora for name in opt.param_groups[0]["param_names"])
    again = trainer(kind, tmp_path / "again", lora, options, optim="paged_adamw_8bit")
    assert_same(finish(again, tmp_path / "checkpoint-3"), opt)


@pytest.mark.parametrize(("kind", "lora"), [("SFT", False), ("DPO", True)])
def test_stepping_in_backward_changes_no_bit(tmp_path, kind, lora):
    settings = {"optim": "adamw_8bit", "max_grad_norm": 0, "gradient_accumulation_steps": 2}
    runs = [trainer(kind, tmp_path, lora, {"step_in_backward": on}, **settings) for on in (0, 1)]
    assert_same(*map(finish, runs))


@pytest.mark.parametrize(("kind", "lora"), [("SFT", False), ("DPO", True)])
def test_8_bit_gradients_train_like_torch_and_resume_exactly(tmp_path, kind, lora):
    settings, options = {"gradient_accumulation_steps": 4}, {"grad_dtype": "int8"}
    stock = trainer(kind, tmp_path / "stock", lora, **settings)
    start, expected = weights(stock.create_optimizer()), weights(finish(stock))
    opt = finish(run := trainer(kind, tmp_path, lora, options, **settings))
    assert 1e-3 < error(weights(opt) - start, expected - start) < 0.15
    assert logged_norms(run) == pytest.approx(logged_norms(stock), rel=0.02)
    again = trainer(kind, tmp_path / "again", lora, options, **settings)
    assert_same(finish(again, tmp_path / "checkpoint-3"), opt)

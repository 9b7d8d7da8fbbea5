"""Taking over from the real bitsandbytes."""

import bitsandbytes as bnb
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import lowprec_optim as lp

from ..helpers import error, flat, moments
from ..takeover import assert_continues, assert_file_opens, assert_stays_small, successor
from .bitsandbytes_runs import OTHERS, other, record

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")
NESTED = "__bnb_optimizer_quant_state__"


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Lion", "AdEMAMix"])
@pytest.mark.parametrize("paged", ["", "Paged"])
@pytest.mark.parametrize("bits", ["", "8bit", "32bit"])
def test_the_run_continues(name, paged, bits, tmp_path):
    if (name, bits) == ("AdEMAMix", "32bit"):
        pytest.skip("That class cannot step in bitsandbytes 0.50.2.")
    cls, run = getattr(lp, name), record(paged + name + bits, [(64, 64), (7, 5, 11, 13), (5,)])
    for state in run["optimizer"]["state"].values() if paged else ():
        # What paging adds to a tensor on a GPU, and `torch.save` keeps.
        vars(state[NESTED]["state1"]).update(is_paged=True, page_deviceid=0)
    assert_continues(cls, run)
    assert_file_opens(cls, run, tmp_path)
    if bits == "8bit":
        assert_stays_small(cls, run)


def test_a_tensor_of_several_pieces():
    assert_continues(lp.AdamW, record("AdamW8bit", [(601, 1001)]))


def test_the_blocks_of_older_versions():
    run = record("Lion8bit")
    state = run["optimizer"]["state"][0][NESTED]
    codes, quant = bnb.functional.quantize_blockwise(
        torch.randn(33, 130), state["qmap1"], blocksize=2048
    )
    state.update(state1=codes, absmax1=quant.absmax)
    opt = successor(lp.Lion, run, moment_dtype="fp32")
    opt.load_state_dict(run["optimizer"])
    assert torch.equal(moments(opt)["moment1"], bnb.functional.dequantize_blockwise(codes, quant))


@pytest.mark.parametrize("name", OTHERS)
def test_its_other_8_bit_optimizers_are_refused_by_name(name):
    with pytest.raises(lp.CheckpointError, match=f"bitsandbytes' {name}\\."):
        lp.inspect(other(name, "8bit", (64, 64)))


def trained(folder, optim, resume=None, **ours):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    args = TrainingArguments(
        folder,
        max_steps=5,
        save_steps=4,
        learning_rate=1e-2,
        weight_decay=0.1,
        optim=optim,
        use_cpu=True,
    )
    trainer = Trainer(
        GPT2LMHeadModel(config),
        args,
        train_dataset=[{"input_ids": r, "labels": r} for r in torch.randint(64, (48, 16))],
    )
    if ours:
        lp.hf.enable(trainer, **ours)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def error_of_the_last_step(resumed, whole, checkpoint):
    start = flat(GPT2LMHeadModel.from_pretrained(checkpoint).parameters())
    return error(*(flat(each.model.parameters()) - start for each in (resumed, whole)))


@pytest.mark.parametrize(("moment_dtype", "limit"), [("fp32", 1e-4), ("int8", 0.02), (None, 0.02)])
def test_trainer_resumes_a_checkpoint_of_adamw_bnb_8bit(tmp_path, moment_dtype, limit):
    theirs, checkpoint = trained(tmp_path, "adamw_bnb_8bit"), tmp_path / "checkpoint-4"
    ours = trained(tmp_path / "ours", "adamw_torch", checkpoint, moment_dtype=moment_dtype)
    assert error_of_the_last_step(ours, theirs, checkpoint) < limit
    dtypes = {row["dtype"] for row in lp.inspect(ours.optimizer).to_records()}
    assert dtypes == ({"fp32"} if moment_dtype == "fp32" else {"int8", "fp16"})
    assert "AdamW at step 4" in str(lp.inspect(checkpoint))


@pytest.mark.parametrize(
    ("optim", "limit"), [("adamw_bnb_8bit", 0.03), ("paged_adamw_8bit", 0.03), ("lion_8bit", 0.15)]
)
def test_trainer_goes_back_to_bitsandbytes(tmp_path, optim, limit):
    ours, checkpoint = trained(tmp_path, optim, moment_dtype="int8"), tmp_path / "checkpoint-4"
    lp.convert(checkpoint, checkpoint / "optimizer.pt", "bitsandbytes", force=True)
    theirs = trained(tmp_path / "theirs", optim, checkpoint)
    assert error_of_the_last_step(theirs, ours, checkpoint) < limit
    states = theirs.optimizer.optimizer.state.items()
    found = {(p.numel() >= 4096, state["state1"].dtype, state["step"]) for p, state in states}
    assert found == {(True, torch.uint8, 5), (False, torch.float32, 5)}

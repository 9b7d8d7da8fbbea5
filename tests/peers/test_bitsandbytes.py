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


@pytest.mark.parametrize(("moment_dtype", "limit"), [("fp32", 1e-4), ("int8", 0.02), (None, 0.02)])
def test_trainer_resumes_a_checkpoint_of_adamw_bnb_8bit(tmp_path, moment_dtype, limit):
    def trained(folder, ours=False, resume=None):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=64, n_positions=16, n_embd=64, n_layer=1, n_head=2)
        args = TrainingArguments(
            tmp_path / folder,
            max_steps=5,
            save_steps=4,
            learning_rate=1e-2,
            weight_decay=0.1,
            optim="adamw_torch" if ours else "adamw_bnb_8bit",
            use_cpu=True,
        )
        trainer = Trainer(
            GPT2LMHeadModel(config),
            args,
            train_dataset=[{"input_ids": r, "labels": r} for r in torch.randint(64, (48, 16))],
            optimizer_cls_and_kwargs=lp.hf.optimizer(args, moment_dtype=moment_dtype)
            if ours
            else None,
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    theirs, checkpoint = trained("theirs"), tmp_path / "theirs" / "checkpoint-4"
    ours = trained("ours", True, str(checkpoint))
    start = flat(GPT2LMHeadModel.from_pretrained(checkpoint).parameters())
    moved, expected = (flat(each.model.parameters()) - start for each in (ours, theirs))
    assert error(moved, expected) < limit
    dtypes = {row["dtype"] for row in lp.inspect(ours.optimizer).to_records()}
    assert dtypes == ({"fp32"} if moment_dtype == "fp32" else {"int8", "fp16"})
    assert "AdamW at step 4" in str(lp.inspect(checkpoint))

"""The callbacks, under the real trainers."""

import csv
import pickle

import pytest
import torch
import transformers

import lowprec_optim as lp
from lowprec_optim import callbacks

from ..helpers import assert_same, run_python
from .test_hf import trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


def test_transformers_loggers_get_the_aggregates(tmp_path):
    seen = []

    class Logger(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            seen.append(dict(logs))

    run, plain = (trainer(tmp_path, moment_dtype="fp16") for _ in "ab")
    run.args.logging_steps = 3
    run.add_callback(Logger())
    callback = callbacks.attach(run, every=3, path=tmp_path / "history.jsonl")
    run.train(), plain.train()
    assert_same(run.optimizer.optimizer, plain.optimizer.optimizer)
    assert ["lowprec/spikes" in logs for logs in seen] == [True, True, False]
    report, records = lp.inspect(run.optimizer).to_pandas(), callback.audit.to_pandas()
    for logs in (seen[1], run.state.log_history[1]):
        assert logs["lowprec/absmax/moment1"] == report["absmax"][::2].max()
        assert logs["lowprec/bf16/worst_error"] == records["error"][2::3].max()
    assert set(lp.History.load(tmp_path / "history.jsonl").to_pandas()["step"]) == {3, 6}


def test_lightning_logs_them_and_gives_the_loss(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean() + 100 * (index == 29)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.named_parameters())

    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    run = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=logger,
        log_every_n_steps=10,
        accumulate_grad_batches=2,
        **dict.fromkeys(quiet, False),
    )
    callback = callbacks.attach(run, every=5)
    run.fit(Module(), iter(torch.randn(40, 64, 4)))
    with open(f"{logger.log_dir}/metrics.csv") as stream:
        rows = list(csv.DictReader(stream))
    assert [(row["step"], row["lowprec/spikes"]) for row in rows] == [("9", "0.0"), ("19", "1.0")]
    assert (
        float(rows[1]["lowprec/fp16/worst_error"])
        == callback.audit.aggregates()["fp16/worst_error"]
    )
    (spike,) = callback.history.spikes()
    assert (spike["step"], spike["loss"]) == (15, pytest.approx(50, abs=1))
    assert isinstance(pickle.loads(pickle.dumps(callback)), lightning.Callback)


def test_bad_input_and_no_framework_is_imported(tmp_path):
    with pytest.raises(TypeError, match="Trainer of transformers or Lightning, not dict"):
        callbacks.attach({})
    with pytest.raises(ValueError, match="every"):
        callbacks.attach(trainer(tmp_path), every=0)
    result = run_python("""
        import sys, lowprec_optim.callbacks
        print(*{"transformers", "lightning", "pytorch_lightning"} & set(sys.modules), end="none")
    """)
    assert result.stdout == "none", result.stderr

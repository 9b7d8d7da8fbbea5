"""The report that anyone with a GPU can make must end in time, and hide no failure."""

import pytest
import torch

import lowprec_optim as lp
from benchmarks import gpu_report

CPU = torch.device("cpu")


def test_a_program_that_ignores_the_interrupt_is_ended(monkeypatch):
    monkeypatch.setattr(gpu_report, "GRACE", 0.1)
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)"
    assert gpu_report.run(["-c", code], 1)[0] == "stopped at the time limit"
    assert gpu_report.run(["-c", "raise SystemExit('why')"], 60) == ("FAILED", "why\n")


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_failures_count_in_a_run_that_was_stopped(workers, tmp_path):
    tests = tmp_path / "test_some.py"
    tests.write_text("def test_good(): pass\ndef test_bad(): raise ValueError('the reason')")
    _, output = gpu_report.run(["-m", "pytest", "-v", *workers, str(tests)], 120)
    outcome, text = gpu_report.summarize("stopped at the time limit", output)
    assert outcome == "FAILED"
    assert text.startswith('{"PASSED": 1, "FAILED": 1}') and "the reason" in text


def test_a_table_has_a_row_for_each_optimizer(capsys):
    factories = {gpu_report.FUSED: torch.optim.AdamW, "ours": lp.AdamW}
    gpu_report.compare("small", [(9,)], torch.float32, CPU, factories)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert [row[0] for row in rows] == ["| device copy", "| torch fused", "| ours"]
    assert (rows[0][-1], rows[1][3]) == ("100% |", "1.00")

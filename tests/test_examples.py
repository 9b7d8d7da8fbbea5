"""The examples, and the code in the docs."""

import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from examples.batches import Collator
from examples.language import Windows

from .helpers import PROCESSES, ROOT


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if python_blocks(page)
]


def run_script(path):
    os.chdir(path.parent)
    os.environ["MPLBACKEND"] = "agg"
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(python_blocks(page)), encoding="utf-8")
    with ProcessPoolExecutor(1, PROCESSES) as process:
        process.submit(run_script, script).result()


def test_the_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, path, anchor)


def test_the_demo_learns_with_less_memory_in_every_format():
    command = [sys.executable, "-m", "examples.demo", "--steps", "30"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"^ (?:torch|ours) .*?((?: +[\d.,]+){7}) *$", output, re.MULTILINE)
    table = [map(float, row.replace(",", "").split()) for row in rows]
    start, _, end, state, gradients, _, _ = zip(*table, strict=True)
    assert end[0] < 0.7 * start[0] and end == pytest.approx([end[0]] * 5, rel=1e-3)
    # The tensors that are too small for blocks add a little.
    assert [size / state[0] for size in state] == pytest.approx(
        [1, 0.5, 0.27, 0.14, 0.14], abs=0.005
    )
    assert [size / gradients[0] for size in gradients] == pytest.approx([1] * 4 + [0.27], abs=0.005)
    assert "numba" in output and "SCALE_VALUE" in output


def test_too_short_a_text_is_explained():
    with pytest.raises(ValueError, match="5 tokens, and at least 128"):
        Windows([0] * 5, Collator("cpu"))


@pytest.mark.parametrize("second", [[3, 4], [3]], ids=["equal", "padded"])
@pytest.mark.parametrize(
    ("label", "dtype"),
    [(1, torch.int64), (0.5, torch.float32), ([1], torch.int64), ([0.5], torch.float32)],
)
def test_batches_are_built_on_their_device(second, label, dtype):
    examples = [{"input_ids": ids, "labels": label} for ids in ([1, 2], second)]
    batch = Collator(device="meta")(examples)
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}
    assert (batch["input_ids"].dtype, batch["labels"].dtype) == (torch.int64, dtype)


def test_padding():
    batch = Collator("cpu", pad_id=9)(
        [{"input_ids": ids, "labels": ids} for ids in ([1, 2], torch.tensor([3]))]
    )
    assert {key: tensor[1].tolist() for key, tensor in batch.items()} == {
        "input_ids": [3, 9],
        "labels": [3, -100],
        "attention_mask": [1, 0],
    }
    with pytest.raises(TypeError, match="device"):
        Collator()

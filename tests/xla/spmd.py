"""Steps sharded weights on four of XLA's CPU devices. SPMD takes a process of its own."""

import os
import re
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])
os.environ |= {"CPU_NUM_DEVICES": "4", "XLA_FLAGS": f"--xla_dump_to={FOLDER}"}

import torch_xla  # noqa: E402
import torch_xla.distributed.spmd as xs  # noqa: E402

import lowprec_optim as lp  # noqa: E402

from ..helpers import Target, assert_same, error, flat, params_of, randn, train, weights  # noqa: E402

torch_xla.runtime.use_spmd()
MESH = xs.Mesh(range(4), (4,), ("x",))
# The first two get 8 bits, and the others fp16.
SPECS = {(16, 512): (None, "x"), (64, 200): ("x", None), (8, 12): (None, "x"), (9,): (None,)}
sharding = torch_xla._XLAC._get_xla_sharding_spec


def build(values):
    opt = Target("auto", "xla").build(lp.AdamW, values, moment_dtype="int8")
    for p in params_of(opt):
        xs.mark_sharding(p, MESH, SPECS[p.shape])
    return opt


def assert_sharded(opt):
    for p in params_of(opt)[:3]:
        assert "devices" in sharding(p)
        assert {sharding(t) for t in opt.state[p].own().values() if t.ndim} == {sharding(p)}


def steps(opt, numbers):
    """Returns the graphs that were compiled."""
    before = set(FOLDER.iterdir())
    for number in numbers:
        for p, grad in zip(params_of(opt), randn(SPECS, number), strict=True):
            p.grad = grad.to(p.device)
            xs.mark_sharding(p.grad, MESH, SPECS[p.shape])
        opt.step()
        torch_xla.sync()
        assert_sharded(opt)
    new = set(FOLDER.glob("*after_optimizations.txt")) - before
    return [path.read_text() for path in new]


opt = build(randn(SPECS))
graphs = steps(opt, [1, 2])
assert any("all-reduce" in graph for graph in graphs)  # Of the peaks.
assert not re.search("all-gather|all-to-all|collective-permute", "".join(graphs))
start = flat(randn(SPECS))
plain = train(Target("torch", "cpu").build(lp.AdamW, randn(SPECS), moment_dtype="int8"), 2)
assert error(weights(opt) - start, weights(plain) - start) < 2**-10

lp.save(opt, FOLDER / "saved")
resumed = [build([p.detach().cpu() for p in params_of(opt)]) for _ in "ab"]
lp.load(resumed[0], FOLDER / "saved")
resumed[1].load_state_dict(opt.state_dict())
steps(opt, [3])
for other in resumed:
    assert_sharded(other)
    steps(other, [3])
    assert_same(other, opt)

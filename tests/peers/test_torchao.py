"""Taking over from the real torchao."""

import io

import pytest
import torch
import torchao.optim
from torch.distributed.fsdp import fully_shard

import lowprec_optim as lp

from ..distributed import sharding
from ..distributed.conftest import stop_ranks  # noqa: F401
from ..distributed.ranks import on_ranks
from ..helpers import params_of, randn, run_python, train
from ..takeover import assert_continues, assert_file_opens, assert_stays_small

SHAPES = [(64, 132), (33, 130), (5,)]
KEYS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.3}


def decoded(tensor):
    return (
        tensor.to(torch.float32, copy=True) if type(tensor) is torch.Tensor else tensor.dequantize()
    )


@torch.compiler.set_stance("force_eager")  # Compiling takes seconds for each shape.
def record(name, dtype=torch.float32, **options):
    params = [t.to(dtype).requires_grad_() for t in randn(SHAPES)]
    opt = train(getattr(torchao.optim, name)(params, **SETTINGS, **options), 3)
    moments = [{KEYS[k]: decoded(v) for k, v in opt.state[p].items() if k in KEYS} for p in params]
    torch.save(opt.state_dict(), stream := io.BytesIO())
    result = {"optimizer": torch.load(io.BytesIO(stream.getvalue())), "moments": moments}
    with torch.no_grad():
        for param, start in zip(params, randn(SHAPES), strict=True):
            param.copy_(start)
    return result | {"weights": [p.detach() for p in params_of(train(opt, 1, first=4))]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW8bit", {}),
        ("AdamW8bit", {"block_size": 64}),
        ("Adam8bit", {}),
        ("AdamW4bit", {}),
        ("AdamWFp8", {}),
    ],
)
def test_the_run_continues(name, options, tmp_path):
    cls, run = lp.AdamW if "AdamW" in name else lp.Adam, record(name, **options)
    assert_continues(cls, run)
    assert_stays_small(cls, run, "int4" if "4bit" in name else "int8")
    assert_file_opens(cls, run, tmp_path)


def test_bf16_weights(tmp_path):
    run = record("AdamW8bit", torch.bfloat16)
    assert_stays_small(lp.AdamW, run)
    assert_file_opens(lp.AdamW, run, tmp_path)


@pytest.mark.parametrize("installed", [True, False])
def test_a_file_in_a_process_that_has_not_imported_torchao(tmp_path, installed):
    torch.save(record("AdamW8bit")["optimizer"], tmp_path / "optimizer.pt")
    hide = "" if installed else "sys.modules['torchao'] = None"
    code = f"import sys, lowprec_optim as lp\n{hide}\nprint(lp.inspect(sys.argv[1]))"
    result = run_python(code, tmp_path)
    assert "at step 3" in result.stdout, result.stderr


@on_ranks(2)
def test_shards_of_which_only_some_are_quantized():
    layers = torch.nn.Linear(128, 128, bias=False), torch.nn.Linear(128, 65)
    model = fully_shard(torch.nn.Sequential(*layers), mesh=sharding.mesh())
    theirs = torchao.optim.AdamW8bit(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        sharding.step(theirs, randn([p.shape for p in model.parameters()]))
    ours = lp.AdamW(model.parameters(), moment_dtype="fp32")
    ours.load_state_dict(theirs.state_dict())
    for param in model.parameters():
        for key, moment in zip(KEYS, ours.moments(param).values(), strict=False):
            assert torch.equal(moment.to_local(), decoded(theirs.state[param][key].to_local()))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_report_gives_the_bytes_that_torchao_holds(name):
    saved = record(name)["optimizer"]
    moments = [state[key] for state in saved["state"].values() for key in KEYS]
    parts = [part for m in moments for part in [*vars(m).values()] or [m]]
    assert lp.inspect(saved).bytes == sum(part.nbytes for part in parts if torch.is_tensor(part))

"""Taking over from bitsandbytes, on checkpoints that it wrote. tests/peers has the live library."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lowprec_optim as lp

from ...helpers import DATA, assert_same, moments, run_python, snapshot, train
from ...takeover import assert_continues, assert_file_opens, assert_stays_small, successor

FOLDER = DATA / "bitsandbytes"
NESTED = "__bnb_optimizer_quant_state__"
RUNS = [
    ("AdamW8bit", lp.AdamW),
    ("Lion8bit", lp.Lion),
    ("AdEMAMix8bit", lp.AdEMAMix),
    ("PagedAdam32bit", lp.Adam),
]


def load(name="AdamW8bit"):
    return torch.load(FOLDER / f"{name}.pt")


@pytest.mark.parametrize(("name", "cls"), RUNS)
@pytest.mark.parametrize("nested", [True, False], ids=["today", "older"])
def test_the_run_continues(name, cls, nested):
    record = load(name)
    for state in () if nested else record["optimizer"]["state"].values():
        state.update(state.pop(NESTED))
    assert_continues(cls, record)


@pytest.mark.parametrize(("name", "cls"), RUNS[:3])
def test_8_bits_stay_8_bits(name, cls):
    assert_stays_small(cls, load(name))


def test_32_bits_stay_32_bits():
    opt = successor(lp.AdamW, record := load("PagedAdam32bit"))
    opt.load_state_dict(record["optimizer"])
    assert {row["dtype"] for row in lp.inspect(opt).to_records()} == {"fp32"}
    train(opt, 1)
    torch.testing.assert_close(record["optimizer"], load("PagedAdam32bit")["optimizer"])


@pytest.mark.parametrize(("name", "cls"), RUNS)
def test_inspect_and_convert(name, cls, tmp_path):
    assert_file_opens(cls, load(name), tmp_path)
    assert "instead of int8" not in str(lp.inspect(tmp_path))


def test_on_to_torch(tmp_path):
    lp.convert((record := load())["optimizer"], tmp_path / "stock.pt", "torch")
    stock = successor(torch.optim.Adam, record)
    stock.load_state_dict(torch.load(tmp_path / "stock.pt"))
    torch.testing.assert_close(train(stock, 1, 4).param_groups[0]["params"], record["weights"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_folder(tmp_path):
    dcp.save({"optimizer": load()["optimizer"]}, checkpoint_id=tmp_path, no_dist=True)
    assert lp.inspect(tmp_path).to_records() == lp.inspect(load()["optimizer"]).to_records()


def test_a_parameter_that_never_stepped_and_a_run_that_never_began():
    record = load()
    for position in (1, 0):
        del record["optimizer"]["state"][position]
        opt = successor(lp.Adam, record)
        opt.load_state_dict(record["optimizer"])
        assert len(opt.state) == position
        assert opt.param_groups[0]["decoupled_weight_decay"] and "alpha" not in opt.param_groups[0]


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad", "SGD", "LAMB", "LARS"])
def test_its_other_optimizers_are_refused_by_name(name):
    params = [torch.zeros(3, requires_grad=True)]
    for read in (lp.inspect, lp.AdamW(params).load_state_dict, lp.Lion(params).load_state_dict):
        with pytest.raises(lp.CheckpointError, match=f"bitsandbytes' {name}\\."):
            read(load("others")[name])


def test_adam_and_lion_are_not_mistaken_for_each_other():
    for name, cls, message in (("Lion8bit", lp.AdamW, "Lion"), ("AdamW8bit", lp.Lion, "AdamW")):
        with pytest.raises(lp.CheckpointError, match=f"checkpoint of {message} cannot be loaded"):
            successor(cls, load(name)).load_state_dict(load(name)["optimizer"])


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("absmax2", None, "absmax2' is missing"),
        ("state2", None, "state2' is missing"),
        ("absmax1", lambda t: t[:-1], "fits no block size"),
        ("absmax2", lambda t: -t, "absmax2' is damaged"),
        ("absmax1", lambda t: t.bfloat16(), "absmax1' is torch.bfloat16"),
        ("qmap1", lambda t: t[:100], "qmap1' has the shape"),
        ("qmap2", lambda t: t * torch.nan, "qmap2' is damaged"),
        ("state1", lambda t: t.float(), "cast on the way"),
        ("state1", lambda t: t.view(130, 33), "shape"),
        ("state1", lambda t: t.t().contiguous().t(), "not contiguous"),
        ("state1", lambda t: t.to("meta"), "meta device"),
        ("max1", lambda _: torch.ones(1), "block_wise=False"),
    ],
)
def test_damage_is_refused_and_changes_nothing(key, change, message):
    record = load()
    state = record["optimizer"]["state"][0][NESTED]
    old = state.pop(key, None)
    if change:
        state[key] = change(old)
    opt = train(successor(lp.AdamW, record), 1)
    before = snapshot(opt)
    with pytest.raises(lp.CheckpointError, match=message):
        opt.load_state_dict(record["optimizer"])
    assert_same(opt, before)


def test_percentile_clipping_is_said_to_end():
    record = load()
    record["optimizer"]["state"][0][NESTED]["gnorm_vec"] = torch.zeros(100)
    opt = successor(lp.AdamW, record, moment_dtype="fp32")
    with pytest.warns(UserWarning, match="percentile_clipping"):
        opt.load_state_dict(record["optimizer"])
    torch.testing.assert_close(moments(opt), record["moments"][0])


def test_bitsandbytes_is_not_imported():
    code = """
        import sys, lowprec_optim as lp
        print(lp.inspect(sys.argv[1]))
        assert "bitsandbytes" not in sys.modules
    """
    result = run_python(code, FOLDER / "AdamW8bit.pt")
    assert result.returncode == 0 and "AdamW at step 3" in result.stdout, result.stderr


@pytest.mark.parametrize("name", [name for name, _ in RUNS])
def test_a_report_gives_the_bytes_that_bitsandbytes_holds(name):
    saved = load(name)["optimizer"]
    held = sum(t.nbytes for state in saved["state"].values() for t in state[NESTED].values())
    assert lp.inspect(saved).bytes == held


@pytest.mark.parametrize("idle_blocks", [0, 1, 3])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_ademamix_has_its_slow_maxima_where_its_device_put_them(device, idle_blocks):
    """The GPU's place for them, `(numel + index) // 256`, is from bitsandbytes' kernels.cu."""
    numel, blocks = 5000, 20
    codes = torch.randint(256, (2, numel), dtype=torch.uint8)
    table, maxima = torch.linspace(-1, 1, 256), torch.rand(2, blocks) + 0.1
    of_squares = torch.ones(blocks)
    maxima[:, blocks - idle_blocks :] = of_squares[blocks - idle_blocks :] = 0
    places = torch.arange(numel) // 256 + (blocks if device == "cpu" else numel // 256)
    if device == "gpu":
        maxima.view(-1)[blocks - 1 :] = torch.cat([maxima[1], torch.zeros(1)])
    tensors = {"state1": codes, "qmap1": table, "absmax1": maxima}
    tensors |= {"state2": codes[0], "qmap2": table.abs(), "absmax2": of_squares}
    (group,) = load("AdEMAMix8bit")["optimizer"]["param_groups"]
    opt = lp.AdEMAMix([param := torch.zeros(numel)], moment_dtype="fp32")
    opt.load_state_dict(
        {"state": {0: {"step": 3, NESTED: tensors}}, "param_groups": [group | {"params": [0]}]}
    )
    expected = table[codes[1].long()] * maxima.flatten()[places]
    assert torch.equal(opt.moments(param)["slow_mean"], expected)

import io
import json
import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

import lowprec_optim as lp

from ...family import every_optimizer
from ...helpers import assert_same, params_of, run_python, snapshot, step, train

FIELDS = [
    *("param", "moment", "dtype", "shape", "bytes", "scale", "absmax", "headroom_bits"),
    *("zero_fraction", "subnormal_fraction", "floor_fraction", "nonfinite"),
]
ODD_NAME = "<script>$x^$</script>[bold]\x1b[2J"


def stepped(grads, cls=lp.AdamW, dtype=torch.float32, **options):
    """An optimizer after one step, from `{name: gradient}`."""
    if cls.__module__.startswith("lowprec"):
        options = {"moment_dtype": "fp16", "backend": "torch", **options}
    params = [(k, torch.zeros_like(g, dtype=dtype).requires_grad_()) for k, g in grads.items()]
    opt = cls(params, **options)
    step(opt, list(grads.values()))
    return opt


def calm(count=4):
    return {f"layer{i}.weight": torch.randn(8, 16) for i in range(count)}


def troubles(report):
    return {(each.param, each.moment, each.kind) for each in report.findings if each.serious}


def expected_statistics(buffer, scale=1.0, root=False):
    info, sizes = torch.finfo(buffer.dtype), np.abs(buffer.cpu().double().numpy()).ravel()
    peak, total = float(sizes[np.isfinite(sizes)].max(initial=0)), max(1, sizes.size)
    return {
        "absmax": peak ** (1 + root) / (scale if scale > 0 else 1),
        "headroom_bits": math.log2(info.max) - math.log2(peak) if peak else None,
        "zero_fraction": (sizes == 0).sum() / total,
        "subnormal_fraction": ((sizes > 0) & (sizes < info.tiny)).sum() / total,
        "floor_fraction": (sizes == info.tiny * info.eps).sum() / total,
        "nonfinite": (~np.isfinite(sizes)).sum(),
    }


def assert_statistics(record, *stored):
    for key, value in expected_statistics(*stored).items():
        assert record[key] == (value and pytest.approx(value, rel=1e-12, abs=0)), key


@every_optimizer
def test_rows_describe_the_state(case, target):
    opt = train(case.build(target, moment_dtype="fp16"), 2)
    before, records = snapshot(opt), lp.inspect(opt).to_records()
    assert_same(opt, before)
    rows = {(row["param"], row["moment"]): row for row in records}
    for index, param in enumerate(params_of(opt)):
        state = opt.state[param]
        for moment in opt.moments(param):
            row, root = rows.pop((f"param_{index}", moment)), f"{moment}_root" in state
            key = next(
                key for key in (f"{moment}_root", f"{moment}_stored", moment) if key in state
            )
            buffer, scale = state[key], float(state[f"{moment}_scale"])
            assert list(row) == FIELDS
            assert (row["shape"], row["scale"]) == (list(buffer.shape), scale)
            assert (row["dtype"], row["bytes"]) == (f"fp{8 * buffer.itemsize}", buffer.nbytes)
            assert_statistics(row, buffer, scale, root)
    assert not rows


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@settings(max_examples=25)
@given(data=st.data())
def test_statistics_of_any_bits(dtype, data):
    info = torch.finfo(dtype)
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, info.max, info.tiny, info.tiny / 2]
    edges += [info.tiny * info.eps, -info.tiny * info.eps, 2 * info.tiny * info.eps]
    values = data.draw(st.lists(st.sampled_from(edges) | st.floats(width=32), max_size=12))
    buffer = torch.tensor(values, dtype=torch.float64).to(dtype)
    state_dict = torch.optim.SGD([torch.zeros(1)], momentum=0.9).state_dict()
    state_dict["state"] = {0: {"momentum_buffer": buffer}}
    report = lp.inspect(state_dict)
    assert_statistics(report.to_records()[0], buffer)
    json.dumps(report.to_records(), allow_nan=False)
    assert "param_0" in str(report)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_large_transposed_tensor_is_counted_whole(dtype):
    grad = torch.randn(700, 900).T * (torch.rand(900, 700) > 0.3)
    grad[-1, -1], grad[0, 0] = 50, 0
    opt = stepped({"w": grad}, moment_dtype=dtype)
    (state,) = opt.state.values()
    assert_statistics(
        lp.inspect(opt).to_records()[0], state["moment1"], float(state["moment1_scale"])
    )


@pytest.mark.parametrize("scale", [0.75, -1.0])
def test_an_edited_scale_is_what_decodes(scale):
    opt = stepped({"w": torch.randn(9)})
    report = lp.inspect({**opt.state_dict(), "w_moment2_0.SCALE_VALUE": scale})
    (state,) = opt.state.values()
    assert_statistics(report.to_records()[1], state["moment2_root"], scale, True)


def test_the_split_between_algorithms_is_shown():
    shapes = {"matrix": (8, 16), "bias": (8,), "head": (2, 8)}
    named = [(name, torch.zeros(shape, requires_grad=True)) for name, shape in shapes.items()]
    groups = [{"params": named[:1], "use_muon": True}, {"params": named[1:], "use_muon": False}]
    opt = train(lp.MuonAdamW(groups, backend="torch"), 1)
    for report in (lp.inspect(opt), lp.inspect(opt.state_dict())):
        assert list(report.to_pandas()["algorithm"]) == ["Muon", *["AdamW"] * 4]
        assert "Muon steps 1 tensor of 128 elements; AdamW steps 2 tensors of 24" in str(report)


def test_a_copy_of_the_weight_is_not_judged_as_a_moment():
    weight = torch.logspace(-30, 0, 8192).view(64, 128).requires_grad_()
    opt = lp.AdamWScheduleFree([weight], lr=0, moment_dtype="int8", backend="torch")
    report = lp.inspect(train(opt, 1))
    assert report.findings == [] and "fp16" not in str(report)
    assert "fp32 instead of int8 for 1 moment: a copy of the weight" in str(report)


def test_match_and_an_optimizer_with_no_state():
    opt = stepped({**calm(), "head[0]": torch.ones(2)})
    assert [row["param"] for row in lp.inspect(opt, "*[13].w*").to_records()[::2]] == [
        "layer1.weight",
        "layer3.weight",
    ]
    assert len(lp.inspect(opt, "head[0]")) == 2
    missed, near = (" ".join(str(lp.inspect(opt, glob)).split()) for glob in ("nothing", "layer"))
    assert missed.endswith("matches 'nothing'. The names are like 'layer0.weight', 'head[0]'.")
    assert near.endswith("Try '*layer*'.")
    fresh = lp.AdamW([torch.zeros(2, requires_grad=True)])
    report = lp.inspect(fresh)
    assert "no moments" in report._repr_html_()
    assert list(report.to_pandas().columns) == FIELDS
    assert not fresh.state
    with pytest.raises(ValueError, match="nothing to plot"):
        report.plot()


def test_a_spike_is_named_and_reset_state_clears_it():
    grads = calm()
    grads["layer2.weight"][0, 0] = 1e14
    opt = stepped(grads)
    report = lp.inspect(opt)
    assert troubles(report) == {("layer2.weight", "moment2", k) for k in ("outlier", "floor")}
    assert str(report).splitlines()[1] == "1 tensor to look at: layer2.weight."
    assert str(report).index("reset_state") < str(report).index("absmax")
    opt.reset_state(params_of(opt)[2])
    assert lp.inspect(train(opt, 1)).findings == []


def test_each_kind_of_trouble():
    wide, spoiled = torch.logspace(-6, 2, 200), torch.tensor([1, math.nan, math.inf])
    assert troubles(lp.inspect(stepped({"w": spoiled}))) == {
        ("w", moment, "nonfinite") for moment in ("moment1", "moment2")
    }
    linear = lp.inspect(stepped({"w": wide}, second_moment="linear"))
    assert troubles(linear) == {("w", "moment2", "linear_floor")}
    assert 'second_moment="root"' in str(linear)
    assert lp.inspect(stepped({"w": wide})).findings == []
    in_half = stepped({"w": torch.full((5,), 1e-3)}, torch.optim.Adam, torch.float16)
    assert troubles(lp.inspect(in_half)) == {("w", "moment2", "flushed")}
    lion = stepped({"w": torch.tensor([1e10, 1, 1, 1])}, lp.Lion)
    assert troubles(lp.inspect(lion)) == {("w", "moment1", "coarse")}
    edited = {**stepped({"w": wide}).state_dict(), "w_moment1_0.SCALE_VALUE": 1e-37}
    assert troubles(lp.inspect(edited)) == {("w", "moment1", "bad_scale")}
    edited["w_moment1_0.SCALE_VALUE"] = 0.75
    assert troubles(lp.inspect(edited)) == {("w", "moment1", "mismatch")}


def test_the_gradients_that_push_the_first_moment_furthest_are_no_mismatch():
    opt = stepped({"w": torch.ones(3)})
    for number in range(1, 80):
        step(opt, [torch.full((3,), (0.999 / 0.9) ** number)])
    moments = opt.moments(params_of(opt)[0])
    assert (moments["moment1"] > 7 * moments["moment2"].sqrt()).all()
    assert lp.inspect(opt).findings == []


def test_it_predicts_what_fp16_would_do_to_a_stock_optimizer():
    grads = {
        "plain": torch.full((500,), 0.5),
        "small": torch.full((500,), 1e-4),
        "wide": torch.logspace(-8, 8, 500),
        "under_eps": torch.logspace(-17, -3, 500),
    }
    stock = stepped(grads, torch.optim.AdamW)
    report = lp.inspect(stock)
    lines = [line.rstrip(" !") for line in str(report).splitlines() if "moment2  fp32" in line]
    assert [line.split("  ")[-1].strip() for line in lines] == ["no", "as is", "scaled", "no"]
    found = {(each.param, each.kind): each for each in report.findings if each.moment == "moment2"}
    assert found.keys() == {("wide", "unfit"), ("wide", "outlier"), ("under_eps", "harmless")}

    ours = stepped(grads)
    param = params_of(ours)[2]
    raised = ours.moments(param)["moment2"] > stock.state[params_of(stock)[2]]["exp_avg_sq"]
    held = raised & (ours.state[param]["moment2_root"] == 2**-24)
    predicted = float(re.match(r"[\d.]+", found["wide", "unfit"].problem)[0])
    assert predicted == pytest.approx(100 * held.float().mean().item(), abs=0.05)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text():
    report = lp.inspect(stepped({**calm(), ODD_NAME: torch.tensor([1e9, math.nan])}))
    shown, page = ODD_NAME.replace("\x1b", r"\x1b"), Page(report._repr_html_())
    assert "script" not in page.tags
    assert shown in page.texts
    console = Console(file=io.StringIO(), force_terminal=True, width=200)
    console.print(report)
    for text in (str(report), console.file.getvalue()):
        assert shown in text
        assert "\x1b[2J" not in text
    figure = report.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.axes[0].get_yticklabels()[-1].get_text() == shown


def test_many_tensors_stay_readable():
    name = "model.layers.{}.self_attention.query_projection.weight"
    grads = {name.format(i): torch.randn(4) for i in range(100)}
    grads[name.format(90)][0] = math.inf
    report = lp.inspect(stepped(grads))
    rows = [line.split() for line in str(report).splitlines() if line.startswith("model.")]
    largest = max(grads.keys() - {name.format(90)}, key=lambda key: grads[key].abs().max())
    assert [row[0] for row in rows] == [name.format(90)] * 2 + [largest] * 2
    assert [("!" in row, "+98" in row) for row in rows] == [(True, False)] * 2 + [(False, True)] * 2
    assert "Folded: 98 more tensors" in str(report)
    assert all(name in str(report.unfolded()) for name in grads)
    shown, folded = (Page(part).texts for part in report._repr_html_().split("<details>"))
    assert [text for text in shown if text in grads] == [row[0] for row in rows]
    assert sum(text in grads for text in folded) == 196
    console = Console(file=io.StringIO(), width=80)
    console.print(report.unfolded())
    lines = console.file.getvalue().splitlines()
    assert set(grads) <= set(lines)
    assert sum(line.startswith(("  moment1", "  moment2")) for line in lines) == 200
    labels = [label.get_text() for label in report.plot(top=3).axes[0].get_yticklabels()]
    assert len(labels) == 3
    assert any(".9" in label for label in labels)


def test_a_table_is_short_even_if_no_names_are_alike():
    report = lp.inspect(stepped({"w" * length: torch.ones(2) for length in range(1, 31)}))
    assert str(report).count("moment1") == 20 and "Folded: 10 more tensors" in str(report)


@pytest.mark.parametrize("options", [{}, {"second_moment": "linear"}, {"moment_dtype": "fp32"}])
def test_the_plot_puts_elements_at_their_sizes(options):
    figure = lp.inspect(stepped({"w": torch.tensor([1e-3, 10.0])}, **options)).plot()
    for axes, share in zip(figure.axes, (0.1, 0.001**0.5), strict=True):
        edges = 10 ** axes.patches[0].get_data().edges
        assert edges[0] <= 1e-3 * share < edges[1]
        assert edges[-2] <= 10 * share < edges[-1]


def test_to_pandas():
    report = lp.inspect(stepped(calm()))
    assert report.to_pandas().to_dict("records") == report.to_records()


def test_imports_are_light_and_missing_extras_are_named():
    result = run_python("""
        import sys, torch
        import lowprec_optim as lp
        assert not {"llvmlite", "rich", "pandas", "matplotlib"} & set(sys.modules)
        sys.modules["pandas"] = sys.modules["matplotlib"] = None
        weight = torch.ones(3, requires_grad=True)
        opt = lp.AdamW([weight], backend="torch")
        history, weight.grad = lp.History(opt), torch.ones(3)
        opt.step()
        report = lp.inspect(opt)
        print(report)
        for call in (report.plot, report.to_pandas, history.plot, history.to_pandas):
            try:
                call()
            except ImportError as error:
                print(error)
    """)
    assert result.stdout.count("pip install pandas matplotlib") == 4, result.stderr

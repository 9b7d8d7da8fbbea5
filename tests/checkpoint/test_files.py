"""The safetensors file: its contents, edits, damage, and failures while saving."""

import json
import math
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import lowprec_optim as lp
from lowprec_optim.checkpoint import container, manifest

from ..helpers import DATA, assert_same, error, moments, params_of, run_python, snapshot, train

KEY = "weight_moment1_0.SCALE_VALUE"


def build():
    torch.manual_seed(0)
    return lp.AdamW(torch.nn.Linear(5, 3).named_parameters(), moment_dtype="fp16")


@pytest.fixture
def path(tmp_path):
    lp.save(train(build(), 2), tmp_path / "optimizer.safetensors")
    return tmp_path / "optimizer.safetensors"


def rewrite(path, change):
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def refused(path, message):
    opt = train(build(), 3)
    before = snapshot(opt)
    with pytest.raises(lp.CheckpointError, match=message):
        lp.load(opt, path)
    assert_same(opt, before)


def as_tensor(text):
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def test_the_file_is_flat_and_as_stored(path):
    tensors, state = load_file(path), train(build(), 2).state_dict()
    suffixes = [
        "moment1_0",
        "moment1_0.SCALE_VALUE",
        "moment2_root_0",
        "moment2_0.SCALE_VALUE",
        "step",
    ]
    assert tensors.keys() == {
        "__lowprec__",
        *(f"{p}_{s}" for p in ("weight", "bias") for s in suffixes),
    }
    torch.testing.assert_close(
        tensors["weight_moment2_root_0"], state["state"][0]["moment2_root"], rtol=0, atol=0
    )
    torch.testing.assert_close(tensors[KEY], torch.tensor(state[KEY]), rtol=0, atol=0)
    contents = json.loads(tensors["__lowprec__"].numpy().tobytes())
    assert (contents["optimizer"], contents["parameters"]) == ("AdamW", ["weight", "bias"])


@pytest.mark.filterwarnings("error")
def test_the_safetensors_library_may_rewrite_it_and_edit_scales(path):
    opt = build()
    rewrite(path, lambda _: None)
    lp.load(opt, path)
    assert_same(opt, train(build(), 2), ("state", "groups"))
    rewrite(path, lambda tensors: tensors.update({KEY: torch.tensor(0.75)}))
    with pytest.warns(UserWarning, match=KEY):
        lp.load(opt, path)
    assert opt.state_dict()[KEY] == 0.75


@pytest.mark.filterwarnings("ignore:.*was changed after")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t["bias_moment1_0"].mul_(2), "bias_moment1_0.*checksum"),
        (lambda t: t["bias_step"].add_(1), "bias_step.*checksum"),
        (
            lambda t: t.update(bias_moment1_0=t["bias_moment1_0"].view(torch.bfloat16)),
            "bias_moment1_0.*checksum",
        ),
        (lambda t: t.update(bias_moment1_0=t["bias_moment1_0"].int()), "bias_moment1_0.*dtype"),
        (lambda t: t.pop(KEY), f"{KEY}.*missing"),
        (lambda t: t.pop("bias_step"), "bias_step.*missing"),
        (lambda t: t[KEY].fill_(math.nan), f"{KEY}.*nan"),
        (lambda t: t[KEY].fill_(1e-37), f"{KEY}.*infinite"),
        (
            lambda t: t.update({"wieght_moment1_0.SCALE_VALUE": torch.tensor(1.0)}),
            f"nearest is '{KEY}'",
        ),
        (lambda t: t.pop("__lowprec__"), "Keep that tensor"),
        (lambda t: t.update(__lowprec__=as_tensor('{"format_version": 4}')), "version 4.*Upgrade"),
        (lambda t: t.update(__lowprec__=as_tensor("[" * 40 + "]" * 40)), "32 levels"),
        (lambda t: t.update(__lowprec__=as_tensor("[" * 10**6)), "32 levels"),
        (lambda t: t.update(__lowprec__=as_tensor(manifest.dumps({}).decode())), "damaged"),
    ],
)
def test_changed_files(path, change, message):
    rewrite(path, change)
    refused(path, message)


@pytest.mark.filterwarnings("error:.*was changed after")
@given(place=st.floats(0, 1, exclude_max=True), mask=st.integers(0, 255))
def test_a_cut_or_a_changed_byte_never_loads_other_values_silently(path, place, mask):
    data, damaged = bytearray(path.read_bytes()), path.with_name("damaged")
    position = int(place * len(data))
    data[position] ^= mask
    damaged.write_bytes(data if mask else data[:position])
    opt = build()
    try:
        lp.load(opt, damaged)
    except (lp.CheckpointError, UserWarning):
        assert_same(opt, build())
    else:
        assert mask
        assert_same(opt, train(build(), 2), ("state", "groups"))


def header(text, length=None):
    return (length or len(text)).to_bytes(8, "little") + text.encode()


def claiming(count):
    return json.dumps(
        {"__lowprec__": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}}
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (header("{}", 2**60), "limit"),
        (header("{}", container.MAX_HEADER_BYTES + 1), "limit"),
        (header(claiming(2**50)), "damaged"),
        (header('{"a":' * 10**5), "damaged"),
    ],
    ids=["empty", "huge", "large", "claims", "deep"],
)
def test_hostile_headers(path, data, message):
    path.write_bytes(data)
    refused(path, message)


def test_a_huge_manifest_is_not_read(path):
    with path.open("wb") as stream:
        stream.truncate(stream.write(header(claiming(2**27))) + 2**27)
    refused(path, "limit")


def test_other_files_are_named_for_what_they_are(path):
    save_file(torch.nn.Linear(5, 3).state_dict(), path)
    refused(path, "model's weights file")
    torch.save(build().state_dict(), path)
    refused(path, "torch.load")
    with pytest.raises(FileNotFoundError, match="nothing"):
        lp.load(build(), path.with_name("nothing"))
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        lp.save(build(), path.parent / "nothing" / "f")
    with pytest.raises(TypeError, match=r"torch\.optim\.adamw\.AdamW"):
        lp.save(torch.optim.AdamW(params_of(build())), path)


def test_settings_of_every_kind_survive(path):
    source, opt = build(), build()
    source.param_groups[0].update(
        lr=torch.tensor(0.1), note={"a": (1, [None]), 2: math.inf}, tag="é\n"
    )
    lp.save(source, path)
    lp.load(opt, path)
    assert_same(opt, source)
    source.param_groups[0]["callback"] = print
    with pytest.raises(lp.CheckpointError, match="callback"):
        lp.save(source, path)
    lp.load(opt, path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "full disk"])
def test_a_failed_save_leaves_the_old_file(path, killed):
    """The kernel's file size limit stops the write half way, by a signal or by an error."""
    before = path.read_bytes()
    result = run_python(
        f"""
        import resource, signal, sys, torch, lowprec_optim as lp
        p = torch.ones(10**6, requires_grad=True)
        opt = lp.AdamW([p])
        opt.set_moments(p, moment1=p)
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        lp.save(opt, sys.argv[1])
        """,
        path,
    )
    assert path.read_bytes() == before
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "File too large" in result.stderr
        assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_format_version_1_still_opens(name, suffix):
    """The files hold three steps from `helpers.train`, on bf16 weights with 16 extra bits."""
    params = [
        torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((4, 6), (5,))
    ]
    opt = getattr(lp, name)(zip(("w", "b"), params, strict=True))
    file = DATA / "format_1" / (name + suffix)
    lp.load(opt, file) if suffix == ".safetensors" else opt.load_state_dict(torch.load(file))
    options = {"amsgrad": True} if name == "AdamW" else {"beta1": 0.9}
    exact = train(
        getattr(lp, name)([p.detach().double().requires_grad_() for p in params], **options), 3
    )
    assert options.items() <= opt.param_groups[0].items()
    for index, p in enumerate(params):
        assert opt.state[p]["step"] == 3 and opt.state[p]["weight_low"].any()
        assert opt.state[p]["moment1"].dtype == torch.float16
        found, expected = moments(opt, index), moments(exact, index)
        assert found.keys() == expected.keys()
        # One by one: beside a first moment, any second moment is nearly zero.
        assert max(error(found[key], expected[key]) for key in expected) < 0.01

"""No file runs code, and none costs more time or memory than its size warrants."""

import argparse
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import lowprec_optim as lp

from ...helpers import assert_same, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Calls:
    """Unpickling this calls a function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def optimizer(steps=2):
    return train(lp.AdamW(torch.nn.Linear(8, 8).named_parameters(), moment_dtype="fp16"), steps)


def with_setting(value):
    saved = optimizer().state_dict()
    saved["param_groups"][0]["note"] = value
    return saved


def write_zip(saved, path):
    torch.save(saved, path)


def write_legacy(saved, path):
    torch.save(saved, path, _use_new_zipfile_serialization=False)


def write_folder(saved, path):
    dcp.save({"optimizer": saved}, checkpoint_id=path, no_dist=True)


every_writer = pytest.mark.parametrize("write", [write_zip, write_legacy, write_folder])


def assert_refused(path, message):
    for use in (lambda: lp.inspect(path), lambda: lp.convert(path, f"{path}.out", "fp32")):
        with pytest.raises(lp.CheckpointError, match=message):
            use()


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@every_writer
def test_ordinary_settings_come_back(write, tmp_path):
    source, opt = optimizer(), optimizer(0)
    source.param_groups[0] |= {"lr": np.float64(0.25), "note": (None, "text", 2**40, 1.5)}
    write(source.state_dict(), tmp_path / "saved")
    lp.convert(tmp_path / "saved", tmp_path / "file", "fp16")
    lp.load(opt, tmp_path / "file")
    assert_same(opt, source, ["state", "groups"])


@every_writer
def test_a_setting_runs_no_code(write, tmp_path):
    write(with_setting(Calls(os.mkdir, str(tmp_path / "ran"))), tmp_path / "saved")
    assert_refused(tmp_path / "saved", "mkdir.*could run code")
    assert not (tmp_path / "ran").exists()


@every_writer
def test_objects_beside_the_optimizer_are_passed_over(write, tmp_path):
    others = {"args": argparse.Namespace(lr=1), "x": Calls(os.mkdir, str(tmp_path / "ran"))}
    write({**others, "optimizer": optimizer().state_dict()}, tmp_path / "saved")
    assert len(lp.inspect(tmp_path / "saved")) == 4
    assert not (tmp_path / "ran").exists()


def test_a_folders_metadata_runs_no_code(tmp_path):
    write_folder(optimizer().state_dict(), folder := tmp_path / "saved")
    edit_metadata(folder, lambda m: setattr(m, "note", Calls(os.mkdir, str(tmp_path / "ran"))))
    assert_refused(folder, "mkdir.*could run code")
    assert not (tmp_path / "ran").exists()


def test_a_folder_opens_whose_enums_were_pickled_by_name(tmp_path):
    write_folder(optimizer().state_dict(), folder := tmp_path / "saved")
    expected = lp.inspect(folder).to_records()
    member = Calls(getattr, dcp.metadata._MEM_FORMAT_ENCODING, "TORCH_CONTIGUOUS_FORMAT")
    edit_metadata(folder, lambda m: setattr(m, "note", member))
    assert lp.inspect(folder).to_records() == expected


def test_a_folder_reads_no_file_outside_itself(tmp_path):
    def point_outside(metadata):
        for info in metadata.storage_data.values():
            info.relative_path = f"../other/{info.relative_path}"

    for name in ("saved", "other"):
        write_folder(optimizer().state_dict(), tmp_path / name)
    edit_metadata(tmp_path / "saved", point_outside)
    assert_refused(tmp_path / "saved", "outside the folder")


def test_a_folder_cannot_claim_more_than_its_files_hold(tmp_path):
    def enlarge(metadata):
        outline = metadata.state_dict_metadata["optimizer.state.0.moment1"]
        outline.size = outline.chunks[0].sizes = torch.Size([10**6, 10**6])

    write_folder(optimizer().state_dict(), tmp_path / "saved")
    edit_metadata(tmp_path / "saved", enlarge)
    assert_refused(tmp_path / "saved", "limit of 64 times")


def shared(kind, levels=5):
    value = kind([0] * 300)
    for _ in range(levels):
        value = kind([value] * 300)
    return value


def nested(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize("write", [write_zip, write_legacy])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shared(list), "holds no optimizer"),
        (lambda: with_setting(shared(list)), "limit of 64 times"),
        (lambda: with_setting(shared(tuple)), "limit of 64 times"),
        (lambda: with_setting(["x" * 10**4] * 10**4), "limit of 64 times"),
        (lambda: with_setting(torch.ones(1).expand(10**6, 10**6)), "limit of 64 times"),
        (lambda: with_setting(Calls(bytearray, 10**12)), "bytearray"),
        (lambda: with_setting(Calls(np.ndarray, (10**6, 10**6))), "damaged"),
        (lambda: with_setting(nested(40)), "32 levels"),
    ],
)
def test_a_small_file_cannot_ask_for_much(write, make, message, tmp_path):
    write(make(), tmp_path / "saved")
    assert_refused(tmp_path / "saved", message)


def test_a_compressed_file_is_not_unpacked(tmp_path):
    write_zip(optimizer().state_dict(), tmp_path / "plain")
    with (
        zipfile.ZipFile(tmp_path / "plain") as plain,
        zipfile.ZipFile(tmp_path / "saved", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_refused(tmp_path / "saved", "is compressed")


@pytest.mark.parametrize("value", [shared(list), Calls(np.ndarray, (10**6, 10**6))], ids=["a", "b"])
def test_a_small_paddle_file_cannot_ask_for_much(value, tmp_path):
    (tmp_path / "o.pdopt").write_bytes(pickle.dumps({"master_weights": value}, protocol=4))
    model = torch.nn.Linear(2, 2)
    with pytest.raises(lp.CheckpointError, match=r"limit of 64 times|damaged"):
        lp.load_paddle(lp.AdamW(model.parameters()), tmp_path / "o.pdopt", model)


@pytest.mark.parametrize("write", [write_zip, write_legacy])
def test_a_file_with_any_byte_changed_opens_or_is_refused(write, tmp_path):
    write(optimizer().state_dict(), path := tmp_path / "saved")
    raw, chance, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in chance.integers(len(raw), size=150):
        path.write_bytes(raw[:place] + bytes([chance.integers(256)]) + raw[place + 1 :])
        try:
            lp.inspect(path, scales_only=True)
        except lp.CheckpointError:
            refused += 1
    assert refused > 20

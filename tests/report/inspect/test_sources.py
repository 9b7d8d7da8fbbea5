import os

import pytest
import safetensors.torch
import torch
from torch import nn

import lowprec_optim as lp

from ...helpers import run_python, train


@pytest.fixture
def opt():
    model = nn.Linear(4, 3)
    return train(lp.AdamW(model.named_parameters(), moment_dtype="fp16", backend="torch"), 2)


def test_every_source_gives_the_same_rows(opt, tmp_path):
    state = opt.state_dict()
    lp.save(opt, tmp_path / "ours")
    torch.save(state, tmp_path / "optimizer.pt")
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save({"epoch": 3, "optimizer_states": [state]}, tmp_path / "last.ckpt")
    files = [tmp_path / name for name in ("ours", "optimizer.pt", "old.pt", "last.ckpt")]
    for source in (state, {"optimizer": state}, tmp_path, str(files[0]), *files):
        assert lp.inspect(source).to_records() == lp.inspect(opt).to_records() != []


def test_wrappers(opt):
    accelerate = pytest.importorskip("accelerate")
    lightning = pytest.importorskip("lightning.pytorch.core.optimizer")
    expected = lp.inspect(opt).to_records()
    for wrapper in (
        accelerate.Accelerator(cpu=True).prepare(opt),
        lightning.LightningOptimizer(opt),
    ):
        assert lp.inspect(wrapper).to_records() == expected
        with lp.History(wrapper) as history:
            opt.step()
        assert history.scalars()
        expected = lp.inspect(opt).to_records()


def test_a_trainer_folder(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    model = Model(4, 3)
    opt = lp.AdamW(model.named_parameters(), moment_dtype="fp16", backend="torch")
    history = lp.History(opt)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"x": torch.randn(4)} for _ in range(16)]
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(opt, None)).train()
    assert lp.inspect(tmp_path / "checkpoint-2").to_records() == lp.inspect(opt).to_records()
    assert sorted(set(history.to_pandas()["step"])) == [1, 2]
    with pytest.raises(FileNotFoundError, match="checkpoint-2"):
        lp.inspect(tmp_path)


def test_only_the_buffers_that_are_asked_for_are_read(opt, tmp_path):
    lp.save(opt, path := tmp_path / "a.safetensors")
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    tensors["weight_moment1_0"][0, 0] += 64
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(lp.CheckpointError, match="weight_moment1_0"):
        lp.inspect(path)
    assert len(lp.inspect(path, match="bias")) == 2
    report = lp.inspect(path, scales_only=True)
    assert list(report.to_pandas()["scale"]) == list(lp.inspect(opt).to_pandas()["scale"])
    assert {row["absmax"] for row in report.to_records()} == {None}
    assert "trouble" not in str(report)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_torch_file_runs_no_code(opt, tmp_path):
    torch.save({**opt.state_dict(), "x": MakesFolder(tmp_path / "made")}, tmp_path / "a.pt")
    with pytest.raises(lp.CheckpointError, match="weights_only"):
        lp.inspect(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def test_bad_sources(opt, tmp_path):
    torch.save(opt.state_dict(), tmp_path / "whole.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:900])
    (tmp_path / "empty").touch()
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    for source, kind, message in [
        (tmp_path / "cut.pt", lp.CheckpointError, "cut short"),
        (tmp_path / "empty", lp.CheckpointError, "cut short"),
        (tmp_path / "model.pt", lp.CheckpointError, "no optimizer's state"),
        (tmp_path / "absent", FileNotFoundError, "does not exist"),
        (tmp_path, FileNotFoundError, "optimizer.pt"),
        ({"a": opt.state_dict(), "b": opt.state_dict()}, lp.CheckpointError, "several"),
        (torch.optim.Rprop([torch.zeros(1)]), lp.CheckpointError, "etas"),
        (nn.Linear(2, 2), TypeError, "Linear"),
    ]:
        with pytest.raises(kind, match=message):
            lp.inspect(source)


SHARDED = """
    import os, sys, torch, torch.distributed as dist
    import lowprec_optim as lp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.set_num_threads(1)
    child = os.fork()
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(not child), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    grads = [torch.randn(5, 4), torch.randn(1, 3)]
    grads[0][4, :2] = torch.tensor([float("nan"), 90.0])
    results = []
    for place in (lambda t: t, lambda t: distribute_tensor(t, mesh, [Shard(0)])):
        params = [place(torch.zeros_like(grad)).requires_grad_() for grad in grads]
        opt = lp.AdamW(params, moment_dtype="fp16", backend="torch")
        history = lp.History(opt)
        for param, grad in zip(params, grads):
            param.grad = place(grad)
        opt.step()
        results.append((lp.inspect(opt).to_pandas(), history.to_pandas()))
    for plain, sharded in zip(*results):
        assert list(sharded["nonfinite"]) == [1, 1, 0, 0]
        assert list(sharded["scale"]) == list(plain["scale"])
        assert (sharded["absmax"] / plain["absmax"] - 1).abs().max() < 2**-8
    dist.barrier()
    dist.destroy_process_group()
    if child:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork") or os.uname().sysname != "Linux", reason="gloo on lo")
def test_sharded_state_reads_as_whole_on_every_rank(tmp_path):
    result = run_python(SHARDED, tmp_path / "store", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(opt, tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save({"optimizer": opt.state_dict()}, checkpoint_id=tmp_path / "optimizer_0")
    lp.convert(tmp_path, tmp_path / "one.safetensors", "fp16")
    for source in (tmp_path, tmp_path / "optimizer_0", tmp_path / "one.safetensors"):
        assert lp.inspect(source).to_records() == lp.inspect(opt).to_records()

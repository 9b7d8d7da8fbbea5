"""Tensors are made on their device and stay there, and nothing slows XLA."""

import ast

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec_optim as lp
from lowprec_optim.engine.step import Step
from lowprec_optim.tensors import shards

from ..family import CASES
from ..helpers import ROOT, Target, assert_same, params_of, randn, snapshot, stored, train, weights

never_waiting = pytest.mark.parametrize(
    "case", [case for case in CASES if case.name != "Prodigy"], ids=lambda case: case.name
)


def data_attributes(source):
    """The lines that use `.data`, other than on an array's `ctypes`."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and node.attr == "data"
        and getattr(node.value, "attr", "") != "ctypes"
    ]


def test_the_library_never_uses_data():
    assert data_attributes("array.ctypes.data\np.grad.data") == [2]
    found = {p: data_attributes(p.read_bytes()) for p in ROOT.glob("lowprec_optim/**/*.py")}
    assert ROOT / "lowprec_optim" / "optimizers" / "base.py" in found
    assert {path: lines for path, lines in found.items() if lines} == {}


@never_waiting
def test_a_step_makes_state_on_the_device_and_reads_nothing_back(case):
    """A meta tensor has no values, so `.item()` or a branch on one would raise."""
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in case.shapes]
    opt = train(case.cls(params, **case.options, moment_dtype="fp16"), 3)
    on_host = {key for key, value in stored(opt.state[params[0]]).items() if not value.is_meta}
    assert on_host == {"step", "_stamp"}


def test_a_model_built_on_meta_and_materialised_later():
    model, plain = torch.nn.Linear(4, 4, device="meta"), torch.nn.Linear(4, 4)
    opt = lp.AdamW(model.parameters(), moment_dtype="fp16")
    for p, value in zip(model.parameters(), plain.parameters(), strict=True):
        torch.utils.swap_tensors(p, torch.nn.Parameter(value.detach().clone()))
    assert_same(train(opt, 3), train(lp.AdamW(plain.parameters(), moment_dtype="fp16"), 3))


def test_the_default_device_touches_nothing(target, tmp_path):
    opt, expected = (target.build(lp.AdamW, [torch.ones(9)], moment_dtype="fp16") for _ in "ab")
    for each in (opt, expected):
        params_of(each)[0].grad = torch.ones(9, device=target.device)
    expected.step()
    with torch.device("meta"):
        opt.step()
        lp.save(opt, tmp_path / "f")
        lp.load(opt, tmp_path / "f")
    assert_same(opt, expected)


@pytest.fixture
def offloaded(monkeypatch):
    """Makes shards as FSDP2's CPUOffloadPolicy does. A meta mesh stands in for the GPU's."""
    from torch.distributed.device_mesh import _mesh_resources
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if torch.__version__ < "2.10":
        pytest.skip("this torch's DTensor cannot work on a meta mesh")
    monkeypatch.setattr(_mesh_resources, "num_devices_per_host", lambda device_type: 2)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    meta = TensorMeta(torch.Size((64, 128)), (128, 1), torch.float32)
    spec = DTensorSpec(DeviceMesh("meta", [0, 1]), (Shard(0),), meta)
    yield lambda part: DTensor(part.clone(), spec, requires_grad=False)
    dist.destroy_process_group()


@pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16", "fp32"])
def test_the_state_of_an_offloaded_shard_stays_on_the_cpu(offloaded, moment_dtype):
    start, grad = randn([(32, 128)] * 2)
    p, plain = torch.nn.Parameter(offloaded(start)), torch.nn.Parameter(start)
    p.grad, plain.grad = offloaded(grad), grad
    opt, expected = (lp.AdamW([each], moment_dtype=moment_dtype) for each in (p, plain))
    for _ in range(2):
        for each in (opt, expected):
            each.step()
            each.load_state_dict(each.state_dict())
    assert all(getattr(t, "_local_tensor", t).is_cpu for t in stored(opt.state[p]).values())
    assert torch.equal(p.to_local(), plain)


class MetaAsGpu(TorchDispatchMode):
    """Records the devices that collectives send from, and lets a meta tensor come back as zeros."""

    def __init__(self):
        super().__init__()
        self.sent_from = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ != "FakeTensor" for kind in types):
            return NotImplemented  # A DTensor comes back here as operations on its shard.
        if func.namespace == "_c10d_functional":
            self.sent_from.add(args[0].device.type)
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and not types:
            return torch.zeros_like(args[0], **kwargs)
        return func(*args, **(kwargs or {}))


def test_an_offloaded_shard_is_gathered_on_the_device_of_its_process_group(offloaded, monkeypatch):
    from torch.distributed.tensor import DTensor, Replicate

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "meta:fake")
    shard = offloaded(torch.ones(32, 128))
    spec = type(shard._spec)(shard.device_mesh, (Replicate(),), shard._spec.tensor_meta)
    replicated = DTensor(torch.ones(64, 128), spec, requires_grad=False)
    for gather in (shards.whole, lambda tensor: shards.part_like(tensor, replicated)):
        with MetaAsGpu() as mode:
            gathered = gather(shard)
        assert mode.sent_from == {"meta"}
        assert gathered.is_cpu and gathered.shape == (64, 128)


def test_a_kernel_gets_no_pointer_from_another_device(monkeypatch):
    opt = Target("numba", "cpu").build(lp.AdamW, [torch.ones(9)], moment_dtype="fp16")
    monkeypatch.setattr(Step, "inputs", lambda *_: {"grad": torch.ones(9, device="meta")})
    with pytest.raises(RuntimeError, match="on cpu has its grad on meta"):
        train(opt, 1)
    assert not opt.state and (weights(opt) == 1).all()


@never_waiting
def test_numbers_reach_other_devices_before_their_memory_is_freed(case):
    """MPS reads the source of a non-blocking copy later, and does not keep it alive."""
    waited = []

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
                waited.append(not kwargs.get("non_blocking"))
            return result

    opt = train(case.build(Target("auto", "meta"), moment_dtype="fp16"), 1)
    with Uploads():
        opt.step()
    assert waited and all(waited)


@pytest.mark.parametrize("steps", [0, 4])
def test_a_step_during_a_graph_capture_raises_and_changes_nothing(steps, monkeypatch):
    opt = train(Target("auto", "cpu").build(lp.AdamW, randn([(9,)]), moment_dtype="fp16"), steps)
    before = snapshot(opt)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        train(opt, 1)
    assert_same(opt, before)

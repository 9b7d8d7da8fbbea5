"""torch's private names stand in one file, and each still does what the library counts on."""

import ast
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint

from lowprec_optim import torch_private
from lowprec_optim.state.names import unwrapped

from .helpers import ROOT

OF_OTHER_LIBRARIES = {
    *("_replace", "_asdict", "_getframe", "_negative_number_matcher"),  # Python
    *("_XLAC", "_get_xla_sharding_spec", "_xla_mark_sharding", "_get_xla_op_sharding"),  # torch_xla
    "_clip_grad_norm",  # transformers
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_other_file_uses_a_private_name_of_torch():
    used, defined = {}, set()
    for path in ROOT.glob("lowprec_optim/**/*.py"):
        for node in (
            () if path.name == "torch_private.py" else ast.walk(ast.parse(path.read_bytes()))
        ):
            match node:
                case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name):
                    used[name] = path.name
                case ast.Call(
                    func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]
                ):
                    used[name] = path.name
                case ast.ImportFrom(module=str(module), level=0) if module.startswith("torch."):
                    used |= dict.fromkeys(
                        [*module.split("."), *(a.name for a in node.names)], path.name
                    )
    assert "_stepper" in used
    foreign = used.keys() - defined - OF_OTHER_LIBRARIES
    assert {name: used[name] for name in foreign if is_private(name)} == {}


def test_the_guard_exists_and_tells_tensors_apart():
    tensors = [torch.ones(2, 3), nn.Parameter(torch.ones(4))]
    guard = torch_private.tensor_guard(tensors)
    assert guard(torch.zeros(2, 3), tensors[1])
    for other in (torch.ones(3, 2).T, torch.ones(2, 4), torch.ones(2, 3).half()):
        assert not guard(other, tensors[1])


def test_tensors():
    tensor = torch.ones(3)
    version = torch_private.version_of(tensor)
    torch_private.foreach_copy([tensor], [torch.tensor([0.0, 3.0, 4.0])])
    assert torch_private.version_of(tensor) > version
    assert torch_private.foreach_norm([tensor], 2, dtype=torch.float64)[0] == 5
    with torch.autocast("cpu"), torch_private.without_autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
    joined = torch_private.flatten([tensor, torch.eye(2)])
    assert torch.equal(torch_private.unflatten(joined, [tensor, torch.ones(2, 2)])[1], torch.eye(2))
    assert torch_private.is_zero_tensor(torch._efficientzerotensor(3))
    assert not torch_private.is_zero_tensor(torch.zeros(3))
    assert [t.tolist() for t in torch_private.sparse_parts(tensor.to_sparse())] == [
        [[1, 2]],
        [3, 4],
    ]


def test_optimizers():
    opt, calls = torch.optim.SGD([nn.Parameter(torch.ones(2))]), []
    for register, hooks in [
        (opt.register_state_dict_pre_hook, torch_private.state_dict_pre_hooks),
        (opt.register_state_dict_post_hook, torch_private.state_dict_post_hooks),
        (opt.register_load_state_dict_pre_hook, torch_private.load_pre_hooks),
        (opt.register_load_state_dict_post_hook, torch_private.load_post_hooks),
    ]:
        register(hook := lambda *_: None)
        assert list(hooks(opt).values()) == [hook]
    opt.register_step_pre_hook(lambda *_: calls.append(1))
    torch_private.without_step_hooks(type(opt).step)(opt)
    opt.step()
    assert calls == [1]
    assert torch_private.INIT_GROUP in vars(torch.optim.Adam)


def test_autograd():
    x, events = torch.ones(2, requires_grad=True), []
    y = checkpoint(torch.sin, x, use_reentrant=True)
    assert type(y.grad_fn) is torch_private.REENTRANT_CHECKPOINT_NODE

    def hook(_):
        torch_private.after_backward(lambda: events.append(x.grad is not None))
        events.append(torch_private.current_backward() >= 0)

    y.register_hook(hook)
    y.sum().backward()
    assert events == [True, True] and torch_private.current_backward() == -1


def test_a_lazy_clone_is_copied_when_its_address_is_asked_for():
    """Otherwise a kernel would write to both tensors."""
    tensor = torch.ones(3)
    address, clone = tensor.data_ptr(), torch_private.lazy_clone(tensor)
    assert clone.data_ptr() != address == tensor.data_ptr()


def test_operators():
    aten, unscale = torch.ops.aten, getattr(torch.ops.aten, torch_private.UNSCALE_OPERATOR)
    assert torch_private.operator_name(aten.add_.Tensor) == "add_"
    assert torch_private.written_arguments(aten.add.out, "ab", {"out": "c"}) == ["c"]
    assert torch_private.written_arguments(unscale.default, "abc", {}) == ["a", "b"]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


def test_dtensors(one_rank):
    sharded = distribute_tensor(torch.ones(4, 2), one_rank, [Shard(0)])
    shard = torch.zeros(4, 2)
    other = torch_private.dtensor_like(shard, sharded, sharded.shape, sharded.stride())
    assert torch_private.local_tensor(other) is shard
    assert torch.equal((other + sharded).full_tensor(), torch.ones(4, 2))
    assert torch_private.sharding_of(other) == torch_private.sharding_of(sharded) is not None
    assert torch_private.is_strided_shard(_StridedShard(0, split_factor=2))
    assert not torch_private.is_strided_shard(Shard(0))


@pytest.mark.filterwarnings("ignore:.*FSDP")
def test_wrapped_models(one_rank):
    layer = nn.Linear(2, 2, bias=False)
    ddp = nn.parallel.DistributedDataParallel(checkpoint_wrapper(layer))
    assert list(map(id, torch_private.ddp_parameters(ddp))) == [id(layer.weight)]
    assert [unwrapped(name) for name, _ in torch.compile(ddp).named_parameters()] == ["weight"]
    assert not torch_private.is_fsdp1_flat(layer.weight)
    flat = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    assert all(map(torch_private.is_fsdp1_flat, flat.parameters()))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has another runtime")
def test_the_openmp_runtime_is_found():
    assert torch_private.native_library().GOMP_parallel

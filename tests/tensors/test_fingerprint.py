"""What a lasting row counts on: any change to a tensor but of its contents is noticed."""

import pytest
import torch

from lowprec_optim import torch_private
from lowprec_optim.tensors.fingerprint import Fingerprint


class Subclass(torch.Tensor):
    pass


# All but the last three keep the address.
CHANGES = {
    "dtype": lambda t: t.view(torch.bfloat16),
    "strides": lambda t: t.t(),
    "shape": lambda t: t.view(2, 8),
    "dimensions": lambda t: t[None],
    "fewer rows": lambda t: t[:2],
    "expanded": lambda t: t[:1].expand(4, 4),
    "negated": torch._neg_view,
    "subclass": lambda t: t.as_subclass(Subclass),
    "device": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "zero tensor": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
}


@pytest.fixture(params=["with torch's guards", "without"], autouse=True)
def _guards(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(torch_private, "tensor_guard", lambda tensors: None)


@pytest.fixture
def tensors():
    weight, state, grad = (torch.zeros(4, 4, dtype=torch.float16) for _ in range(3))
    return Fingerprint(weight, [state], grad), weight, state, grad


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_or_gradient_is_noticed(tensors, change):
    known, weight, _, grad = tensors
    assert known.grad_address(CHANGES[change](weight), grad) is None
    assert known.grad_address(weight, CHANGES[change](grad)) is None
    assert known.grad_address(weight, grad) == grad.data_ptr()


@pytest.mark.parametrize("change", ["dtype", "strides", "shape", "fewer rows", "expanded"])
def test_state_that_changed_in_place_is_noticed(tensors, change):
    known, weight, state, grad = tensors
    state.data = CHANGES[change](state.data)
    assert known.grad_address(weight, grad) is None


def test_only_the_gradient_may_move(tensors):
    known, weight, state, grad = tensors
    other = grad.clone()
    assert known.grad_address(weight, other) == other.data_ptr()
    assert known.grad_address(weight.clone(), grad) is None
    other.untyped_storage().resize_(0)
    assert known.grad_address(weight, other) is None
    state.data = state.clone()
    assert known.grad_address(weight, grad) is None


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(tensors, mode):
    known, weight, _, grad = tensors
    with mode():
        assert known.grad_address(weight, grad) == grad.data_ptr()
    assert known.grad_address(weight, grad) == grad.data_ptr()

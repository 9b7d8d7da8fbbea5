"""What a reused plan counts on: any change to a tensor but of its contents is noticed."""

import pytest
import torch

from lowprec_optim.tensors import outline
from lowprec_optim.tensors.outline import Outline

COUNT = 2 * outline._AT_ONCE + 3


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
        monkeypatch.setattr(outline, "_Guards", None)


def tensors():
    return [torch.zeros(4, 4, dtype=torch.float16) for _ in range(COUNT)]


def addresses(some):
    return [tensor.data_ptr() for tensor in some]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_wherever_it_is(change):
    some = tensors()
    known = Outline(some)
    for place in (0, outline._AT_ONCE - 1, outline._AT_ONCE, COUNT - 1):
        changed = [*some[:place], CHANGES[change](some[place]), *some[place + 1 :]]
        assert known.addresses(changed) is None
        assert known.addresses(some) == addresses(some)


def test_one_tensor_more_or_less_is_noticed():
    some = tensors()
    assert Outline(some).addresses(some[:-1]) is None
    assert Outline(some[:-3]).addresses(some) is None


def test_other_tensors_of_the_same_outline_give_their_own_addresses():
    known, others = Outline(tensors()), tensors()
    others[1] = others[0]  # As when two parameters are given one gradient.
    assert known.addresses(others) == addresses(others)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode):
    some = tensors()
    known = Outline(some)
    with mode():
        assert known.addresses(some) == addresses(some)
    assert known.addresses(some) == addresses(some)

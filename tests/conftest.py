import os
import zlib
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from .helpers import Target

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests that take `target` run once for each backend:device here.
_DEFAULT = "torch:cpu,numba:cpu" + ",torch:cuda,triton:cuda" * torch.cuda.is_available()
TARGETS = os.environ.get("TEST_TARGETS", _DEFAULT).split(",")

# Triton's interpreter takes about 0.1 s to step one small tensor. There, --sample keeps only so
# many cases of these tests.
SLOW_TO_INTERPRET = {
    "test_16_extra_bits_are_exactly_the_fp32_weight": 1,
    "test_8_extra_bits_keep_24": 1,
    "test_centered_rmsprop_survives_nearly_constant_gradients": 1,
    "test_each_parameter_counts_its_own_steps": 1,
    "test_fp16_moments_move_the_weights_alike": 1,
    "test_gradients_as_wide_as_an_embedding_tables": 0,
    "test_idle_elements_stay_finite_without_eps": 0,
    "test_optimizers_that_load_one_dict_go_their_own_ways": 1,
    "test_small_weight_decay_neither_stalls_nor_races": 0,
    "test_so_it_does_on_bf16_weights": 1,
    "test_the_step_is_that_of_the_decoded_gradient": 2,
    "test_torchs_own_valid_inputs": 1,
    "test_weights_that_are_not_row_major": 1,
}


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        action="store_true",
        help="run only a few cases of each test",
    )


def sample(items):
    """Three cases of one test, as different as can be. Each test begins at another case.

    A test that backends or devices agree gets every value of each parameter.
    """
    name = items[0].originalname
    limit = None if "agree" in name and "replicas" not in name else 3
    if os.environ.get("TRITON_INTERPRET") == "1":
        limit = SLOW_TO_INTERPRET.get(name, limit)
    first = zlib.crc32(name.encode()) % len(items)
    items = items[first:] + items[:first]
    values = {
        item: [(key, id(value)) for key, value in item.callspec.params.items()] for item in items
    }
    uses, chosen = Counter(), []
    while True:
        best = min(items, key=lambda item: sorted(uses[value] for value in values[item]))
        if all(uses[value] for value in values[best]):
            return chosen[:limit]
        uses.update(values[best])
        chosen.append(best)


@pytest.hookimpl(trylast=True)  # After -k and -m.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample"):
        return
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            tests[item.parent, item.originalname].append(item)
    dropped = {item for cases in tests.values() for item in set(cases) - set(sample(cases))}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(params=TARGETS)
def target(request):
    return Target(*request.param.split(":"))


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for variable in ("LOWPREC_MOMENT_DTYPE", "LOWPREC_BACKEND", "xpu_adamw_moment_dtype"):
        monkeypatch.delenv(variable, raising=False)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)

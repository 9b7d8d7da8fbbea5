import os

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

import pytest

from .ranks import World


@pytest.fixture(scope="package", autouse=True)
def stop_ranks():
    yield
    World.stop()

import pytest
import torch
import torch._dynamo
from hypothesis import HealthCheck, settings

import loader
from tests.support.cases import CASES
from tests.support.oracle import SECOND_TYPE

if SECOND_TYPE == "sim":
    from tests.support import simdev  # noqa: F401

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=10_000, derandomize=False)
settings.load_profile("quick")
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every OpInfo operator, and a tensor of over 4 GiB")
    parser.addoption("--pretrained", action="store_true", help="the real checkpoints of the model families")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LOADER_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def saved(tmp_path_factory):
    """Saves a program to a new path, and returns the path."""

    def save(program, name="model", **options):
        path = tmp_path_factory.mktemp("saved") / name
        loader.save(program, path, **options)
        return path

    return save


@pytest.fixture
def small():
    """A program with tied weights and a dynamic batch."""
    return CASES["tied"]().export()

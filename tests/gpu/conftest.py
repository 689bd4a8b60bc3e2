"""These tests run on a pretend GPU, or with `--real-gpu` on the machine's own."""

import sys
from contextlib import nullcontext

import pytest
import torch

from gpu import pretend
from gpu.ranks import Ranks
from gpu.worker import ABSENT
from hyperprune.engine.hardware import join
from hyperprune.errors import InputError


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run tests/gpu on CUDA, and fail without it")


def pytest_configure(config):
    if config.getoption("--real-gpu", False):
        sys.modules.update(dict.fromkeys(ABSENT))
        try:
            join("cuda")
        except InputError as error:
            raise pytest.UsageError(f"these tests need a real GPU, and none ran. {error}") from None


@pytest.fixture(scope="session")
def real(pytestconfig):
    return pytestconfig.getoption("--real-gpu", False)


@pytest.fixture
def gpu(real):
    torch.backends.cudnn.allow_tf32 = True  # as users have it; a job that ran in this process turned it off
    with nullcontext(torch.device("cuda", 0)) if real else pretend.pretend_gpu(tf32=True) as device:
        yield device


@pytest.fixture
def pretend_gpu(real):
    if real:
        pytest.skip("is for the pretend GPU alone")
    return pretend.pretend_gpu


@pytest.fixture(scope="package")
def ranks(real):
    yield (started := Ranks(real))
    started.close()

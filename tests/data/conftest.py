import itertools

import pytest

from hyperprune.config.data import DataConfig
from hyperprune.data import Data, named
from hyperprune.data.geometry import Intake
from hyperprune.data.prepare import prepare_data


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test may reach the real addresses, or find the machine's own Fashion-MNIST."""
    for name in ("CIFAR_ADDRESS", "FASHION_ADDRESS"):
        monkeypatch.setattr(named, name, (tmp_path / "nowhere").as_uri() + "/")
    monkeypatch.setattr(named, "FASHION_DEBIAN", tmp_path / "debian")


@pytest.fixture
def prepare(tmp_path_factory):
    """Prepare a source, and open the folder after moving it, as the chain does."""
    base, numbers = tmp_path_factory.mktemp("prepared"), itertools.count()

    def run(source, model_size=224, fixed_size=False, partition=None, **settings):
        folder, intake = base / str(next(numbers)), Intake((model_size, model_size), fixed_size)
        prepare_data(DataConfig(source=str(source), **settings), folder, intake, partition)
        return Data(folder.rename(folder.with_suffix(".moved")))

    return run

"""Masks and boxes are augmented on the GPU as on the CPU."""

import pytest
import torch

from hyperprune.config.data import DataConfig
from hyperprune.data import Data
from hyperprune.data.batchwise import changed, changes_for
from hyperprune.data.prepare import prepare_data
from hyperprune.protocols import Replica


@pytest.mark.parametrize(
    ("task", "cache_mb", "names"), [("segmentation", 0, ["vflip", "cutmix"]), ("detection", 64, ["vflip"])]
)
def test_batches_equal_those_of_the_cpu(gpu, tmp_path, task, cache_mb, names):
    prepare_data(DataConfig(source="shapes", limit=16, cache_mb=cache_mb), tmp_path, 224, task=task)
    ours, theirs = (next(Data(tmp_path, each).feed(8, 0)) for each in (Replica(device=gpu), Replica()))
    torch.testing.assert_close(ours.inputs.cpu(), theirs.inputs, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.labels.cpu(), theirs.labels)
    after = changed(changes_for(names, 4, task=task), ours, 0)
    assert after.inputs.device == after.labels.device == gpu

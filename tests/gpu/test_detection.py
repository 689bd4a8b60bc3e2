"""Detectors on the GPU."""

import pytest
import torch

from detection.test_raw import BUILDERS, LABELS, PICTURES, built_in, pair, shrunk
from hyperprune.engine.scores import measure, scored
from hyperprune.objectives.detection import Detection
from hyperprune.protocols import Batch


@pytest.mark.slow
@pytest.mark.parametrize("name", ["built in", *BUILDERS])
def test_the_loss_the_teacher_and_the_scores_are_as_on_the_cpu(gpu, name):
    def results(device):
        teacher = (pair(BUILDERS[name])[1] if name in BUILDERS else built_in()).place(device).eval()
        student, batch = shrunk(teacher, (36, 48)), Batch.of(PICTURES.to(device), LABELS.to(device))
        with torch.no_grad():
            taught = teacher(batch.inputs)
        raw = student(batch.inputs)
        losses = torch.stack([raw.loss(batch.labels)["loss"], raw.distance(taught, 1)])
        losses.sum().backward()
        assert losses.device == device
        return [*losses.tolist(), scored(Detection(), [measure(Detection(), student, [batch])])["loss"]]

    assert results(gpu) == pytest.approx(results(torch.device("cpu")), rel=0.03, abs=1e-3)

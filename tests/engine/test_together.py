"""Tasks that score several networks read each validation batch once, and keep none."""

import weakref

import pytest
import torch

from hyperprune.config.nas import PathsConfig
from hyperprune.config.slimmable import InPlaceConfig
from hyperprune.engine.scores import added, measure
from hyperprune.models.widths import Widths
from hyperprune.nas.supernet import TrainPaths
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.widths import ClassifyWidths
from hyperprune.structure.recalibration import untracked
from nas import jobs as nas
from slimmable import jobs as slimmable
from slimmable.test_probe import probe
from toys import Blobs


class Watched:
    """Notes the most tensors that are alive at once, of those that it has been shown."""

    def __init__(self):
        self.alive, self.most = [], 0

    def note(self, tensor):
        self.alive = [each for each in self.alive if each() is not None] + [weakref.ref(tensor)]
        self.most = max(self.most, len(self.alive))
        return tensor

    def batches(self, change=torch.clone):
        return (each._replace(inputs=self.note(change(each.inputs))) for each in Blobs().batches("val", 8))


def paths(validation, **settings):
    return TrainPaths(
        nas.supernet("mobile"), nas.training(), PathsConfig(**settings), nas.COURSE, 0, validation
    )


def test_each_width_scores_as_its_own_network():
    widths, watched = Widths(slimmable.classifier(), [0.5]), Watched()
    task = ClassifyWidths(widths, nas.training(), InPlaceConfig(), nas.COURSE, Classification())
    sums = task.validate(watched.batches())
    assert watched.most <= 2 and sums["examples"] == 88
    for number, name in enumerate(("width1", "width0.5")):
        alone = measure(task.objective, widths.extract(number).eval(), Blobs().batches("val", 88))
        torch.testing.assert_close(sums[f"{name}/loss"], alone["loss"], atol=1e-3, rtol=0)
    assert task.validate([])["examples"] == 0  # a process may get no batch


def test_the_monitor_keeps_neither_its_voters_nor_what_they_vote_on():
    task, watched = slimmable.contrast("simclr", slow_start=0), Watched()
    task.bank = watched.batches
    sums = task.validate(watched.batches())
    assert watched.most <= 2 and sums["examples"] == 88 and "width0.25/top1" in sums


def test_a_probe_keeps_neither_features_nor_logits():
    (task, _), features, logits = probe(), Watched(), Watched()
    task.heads.register_forward_hook(lambda _, __, each: logits.note(each[0]) is None or None)
    assert task.validate(features.batches(task.backbones))["examples"] == 88
    assert features.most <= 2 and 0 < logits.most <= 2


def test_each_monitored_path_has_its_own_statistics_and_the_supernet_keeps_its():
    task, watched = paths(None), Watched()
    before = [buffer.clone() for buffer in task.supernet.net.buffers()]
    sums = task.validate(watched.batches())
    torch.testing.assert_close([*task.supernet.net.buffers()], before, atol=0, rtol=0)
    alone = [task.supernet.score(task._uniform(number), Blobs().batches("val", 8), 4) for number in (0, 1)]
    torch.testing.assert_close(sums, added(alone), atol=0, rtol=0)
    assert watched.most <= 2 and alone[0]["loss"] != alone[1]["loss"]


@pytest.mark.parametrize("steps", [range(13), [9, 10, 11, 3, 4]])
def test_guided_steps_take_the_validation_batches_in_turn(steps):
    watched = Watched()
    task, every = paths(watched.batches, paths="guided"), list(Blobs().batches("val", 8))
    path = task.supernet.under(task.space.route(choice := task.space.plainest()))
    for index in steps:
        with untracked(task.supernet.net):
            expected = measure(task.objective, path, [every[index % 11]])
        assert task._quickly(choice, index)["loss"] == expected["loss"]
    assert watched.most <= 3

"""Keeping and validating every Nth epoch, and curves within one. None may change what is learnt."""

import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import hyperprune
from commands import unmanaged
from disturbing import Run, events_in
from federated import jobs
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.data import Data
from hyperprune.engine.loop import Engine
from hyperprune.errors import Interrupted
from hyperprune.objectives.training import Train, epochs_of, steps_of
from toys import Blobs, classify, convnet, seeded

slow = pytest.mark.slow


def trained(federated=False, task=Train, resume=None, **settings):
    """Five epochs of four steps. Gives the weights, the points, the epochs saved and the step kept."""
    model, points, saved = seeded(convnet, dropout=0.3), [], []
    config = TrainConfig(5, 22, lr=0.05, **{"keep": "last"} | settings).resolved(88)
    more = {
        "record": lambda values, step: points.append((step, values)),
        "checkpoint": saved.append,
        "resume": resume,
    }
    engine = jobs.engine(**more) if federated else Engine(0, config=EngineConfig(precision="fp32"), **more)
    kept = engine.fit(classify(model, config, 20, task), Blobs(), steps_of(config, {"train": 88, "val": 88}))
    return model.state_dict(), points, saved, kept


def curve(points, name):
    return [(step, values[name]) for step, values in points if name in values]


@pytest.mark.parametrize("federated", [False, True])
def test_weights_and_epoch_means_stay_as_they_were(federated):
    weights, points, *_ = trained(federated)
    others, fewer, saved, _ = trained(federated, validate_every=2, save_every=2, log_every=3)
    torch.testing.assert_close(others, weights, atol=0, rtol=0)
    assert curve(fewer, "train/loss") == curve(points, "train/loss") and not curve(points, "step/loss")
    assert curve(fewer, "val/loss") == [each for each in curve(points, "val/loss") if each[0] in (8, 16, 20)]
    # A round of two steps is not cut short for a point.
    steps = [4, 6, 10, 12, 16, 18] if federated else [3, 6, 9, 12, 15, 18]
    assert saved == [2, 4] and [step for step, _ in curve(fewer, "step/loss")] == steps


def test_the_best_of_the_validated_epochs_is_kept():
    class Scripted(Train):
        def step(self, step):
            super().step(step)
            self.epoch = (step.index + 1) // 4

        def validate(self, batches):
            return super().validate(batches) | {
                "top1": torch.tensor(88.0 * [99, 60, 99, 80, 70][self.epoch - 1])
            }

    assert trained(task=Scripted, keep="best", validate_every=2)[3] == 16
    assert trained(task=Scripted, keep="best", validate_every=9)[3] == 20


def test_a_point_is_the_mean_of_its_steps_also_after_a_resume(tmp_path):
    losses, rates = [], []

    class Watched(Train):
        def loss(self, batch):
            losses.append((metrics := super().loss(batch))["loss"].item())
            return metrics

        def step(self, step):
            super().step(step)
            rates.append(self.optimisers["train"].core.param_groups[0]["lr"])

    class Stopped(Train):
        def step(self, step):
            super().step(step)
            if step.index == 7:  # between two points, at the end of an epoch
                signal.raise_signal(signal.SIGTERM)

    _, points, *_ = trained(task=Watched, log_every=3)
    means = torch.tensor(losses[:18]).view(6, 3).mean(1).tolist()
    assert [value for _, value in curve(points, "step/loss")] == pytest.approx(means)
    assert [value for _, value in curve(points, "step/lr")] == pytest.approx(rates[2::3])
    with pytest.raises(Interrupted):
        trained(task=Stopped, resume=tmp_path, log_every=3)
    assert curve(trained(resume=tmp_path, log_every=3)[1], "step/loss") == curve(points, "step/loss")[2:]


@pytest.mark.parametrize(("steps", "every"), [(99, 0), (350, 50), (5000, 250)])
def test_only_long_epochs_get_points_by_default(steps, every):
    config = TrainConfig(batch_size=10)
    assert epochs_of(config, 10 * steps).log_every == every
    assert epochs_of(replace(config, log_every=0), 10 * steps).log_every == 0


RUN = ["data={source: digits, limit: 200}", "model.name=convnet", "engine.precision=fp32"]
RUN += ["pretrain={epochs: 4, keep: last}", "retrain={epochs: 2, keep: last}"]
RUN += ["search={methods: [magnitude], recalibrate: 2, compensate: false}"]
BRIEF = ["pretrain={epochs: 2, keep: last}", "retrain={epochs: 2, keep: last}", "search.recalibrate=2"]
OFTEN = [
    "pretrain={save_every: 2, validate_every: 3, log_every: 2}",
    "retrain={save_every: 1, validate_every: 2}",
]


def weights_in(run):
    files = (path for path in run.glob("seed0/**/*.safetensors") if "checkpoints" not in path.parts)
    return {path.relative_to(run): path.read_bytes() for path in files}


def test_kept_epochs_are_model_folders_that_the_user_may_use_or_delete(tmp_path):
    unmanaged(*RUN, *OFTEN, cwd=tmp_path, until="retrain")
    run = tmp_path / "results/run"
    images, labels, _ = next(Data(run / "prepare/data").batches("val", 1000))
    for job, epochs in (("dense/pretrain", [2, 4]), ("magnitude-macs50/retrain", [1, 2])):
        folder = run / "seed0" / job
        assert sorted(path.name for path in folder.glob("checkpoints/*")) == [f"epoch{n}" for n in epochs]
        first, last = (hyperprune.load(folder / f"checkpoints/epoch{n}")(images) for n in epochs)
        *_, logged = (e["values"]["val/loss"] for e in events_in(folder) if "val/loss" in e.get("values", ()))
        assert F.cross_entropy(last, labels).item() == pytest.approx(logged, rel=1e-4)
        assert not torch.allclose(first, last)

    kept = run / "seed0/magnitude-macs50/retrain/checkpoints/epoch1"
    unmanaged(*RUN, "name=next", f"model.weights={kept}", "pretrain.epochs=0", cwd=tmp_path, until="pretrain")
    assert torch.equal(hyperprune.load(tmp_path / "results/next/seed0/dense/pretrain")(images), first)

    shutil.rmtree(kept.parent)
    again = unmanaged(*RUN, *OFTEN, "pretrain.log_every=1", cwd=tmp_path, until="retrain")
    assert "redone" not in again and "epoch 1/" not in again


@slow
@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ([*RUN, "federated={clients: 2, retrain: device}"], 2),
        ([*RUN, "federated={clients: 2, retrain: adaptive}", "search={methods: [logits], steps: 4}"], 2),
        ([*RUN, "search={methods: [cotrain], steps: 4, start_epoch: 2}"], 4),
        ([*RUN, "slimmable.widths=[0.5]", "search.methods=[]"], 2),
        (
            [
                *RUN,
                "slimmable.widths=[0.5]",
                "search.methods=[]",
                "pretrain.task=mocov2",
                "retrain.mode=probe",
            ],
            3,
        ),
        (["demo_oneshot", *BRIEF, "data.limit=128", "search={methods: [oneshot], queries: 2}"], 2),
        (
            [
                "demo_darts",
                *BRIEF,
                "data.limit=64",
                "model.space={width: 2, depth: 3}",
                "search.supernet_width=2",
            ],
            2,
        ),
        (["demo_video", *BRIEF, "data={limit: 32, image_size: 16}", "search.methods=[magnitude]"], 2),
    ],
)
def test_each_family_keeps_epochs_and_learns_the_same(tmp_path, settings, count):
    unmanaged(*settings, "name=plain", cwd=tmp_path, until="retrain")
    unmanaged(*settings, *OFTEN, "name=run", cwd=tmp_path, until="retrain")
    run = tmp_path / "results/run"
    assert weights_in(run) == weights_in(tmp_path / "results/plain")
    assert len(list(run.glob("seed0/*/*/checkpoints"))) == count
    for card in run.glob("seed0/*/*/checkpoints/**/model.json"):
        example = torch.rand(2, *json.loads(card.read_text())["input_shape"])
        assert hyperprune.load(card.parent)(example).isfinite().all()


@slow
def test_two_processes_keep_every_epoch_through_a_kill(tmp_path):
    settings = [
        "pretrain={epochs: 4, save_every: 1, log_every: 3}",
        "search.methods=[]",
        "launch.processes=2",
    ]
    with Run(tmp_path, *settings, "engine.checkpoint_seconds=600") as run:
        run.words += ["--", "--until", "pretrain"]
        attempt, job = run.start(), "seed0/dense/pretrain"
        (early,) = attempt.until(lambda: list(run.work(job).glob("*/result/checkpoints/epoch2")))
        before = hyperprune.load(early).state_dict()
        for worker in attempt.workers().values():
            worker.kill()
        attempt.end(succeeds=False)
        assert "resumed at step" in run.complete()
    folder = run.folder / job
    assert sorted(path.name for path in folder.glob("checkpoints/*")) == [f"epoch{n}" for n in range(1, 5)]
    torch.testing.assert_close(
        hyperprune.load(folder / "checkpoints/epoch2").state_dict(), before, atol=0, rtol=0
    )
    steps = [event["step"] for event in events_in(folder) if "step/loss" in event.get("values", ())]
    assert steps == list(range(3, steps[-1] + 1, 3))

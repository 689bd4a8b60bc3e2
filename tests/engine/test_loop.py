import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from commands import WITH_HELPERS, in_two_processes
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.hardware import compute_dtype
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.engine.optimisers import schedule_for
from hyperprune.errors import HyperpruneError, Interrupted
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.distillation import Distillation, distillation
from hyperprune.objectives.training import Train
from toys import Blobs, classify, convnet, scores_of, seeded, statistics_of

FP32 = EngineConfig(precision="fp32")


def fit(model, engine=None, task=Train, course=None, **settings):
    config = TrainConfig(**{"epochs": 3, "batch_size": 22, "lr": 0.05} | settings).resolved(88)
    (engine or Engine(0, config=FP32)).fit(
        classify(model, config, 12, task), Blobs(), course or StepRange(12, 4)
    )
    return model.state_dict()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_training_equals_a_plain_loop(optimizer):
    settings = {"label_smoothing": 0.1, "clip": 0.3, "weight_decay": 0.01, "warmup_epochs": 0, "lr": 0.01}
    found = fit(seeded(convnet, norm=False), optimizer=optimizer, accumulate=3, **settings)

    model = seeded(convnet, norm=False)
    groups = [
        {"params": [p for name, p in model.named_parameters() if name.endswith(kind)], "weight_decay": decay}
        for kind, decay in (("weight", 0.01), ("bias", 0))
    ]
    plain = (
        torch.optim.SGD(groups, 0.01, 0.9, nesterov=True)
        if optimizer == "sgd"
        else torch.optim.AdamW(groups, 0.01)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(plain, 12)
    for _, batch in zip(range(12), Blobs().feed(22, 0), strict=False):
        plain.zero_grad()
        F.cross_entropy(model(batch.inputs), batch.labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        plain.step()
        schedule.step()
    torch.testing.assert_close(found, model.state_dict(), atol=1e-4, rtol=1e-3)


def test_two_fits_follow_one_rate_schedule():
    model, config = seeded(convnet), TrainConfig(epochs=3, batch_size=22, lr=0.05).resolved(88)
    task = classify(model, config, 12)
    for course in (StepRange(12, 4, stop=8), StepRange(12, 4, first=8)):
        Engine(0, config=FP32).fit(task, Blobs(), course)
    last = task.optimisers["train"].core.param_groups[0]["lr"]
    assert last == pytest.approx(0.05 * schedule_for(config, 12)(11 / 12))


def test_a_cpu_with_bf16_uses_it_unless_the_network_is_depthwise(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    cpu, depthwise = torch.device("cpu"), torch.nn.Conv2d(4, 4, 3, groups=4)
    assert compute_dtype("auto", cpu, convnet()) == compute_dtype("bf16", cpu, depthwise) == torch.bfloat16
    assert compute_dtype("auto", cpu, depthwise) == torch.float32


def test_warm_up_then_steps():
    factor = schedule_for(TrainConfig(epochs=8, schedule="step", warmup_epochs=2), steps=8)
    assert [factor(step / 8) for step in range(8)] == pytest.approx([0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])


def test_two_processes_train_and_score_as_one(tmp_path):
    script = Path(__file__).with_name("replicated.py")
    subprocess.run([sys.executable, script, tmp_path / "one"], env=WITH_HELPERS, check=True)
    in_two_processes(script, tmp_path / "two")
    for one, two in zip(torch.load(tmp_path / "one"), torch.load(tmp_path / "two"), strict=True):
        torch.testing.assert_close(two["weights"], one["weights"], atol=1e-4, rtol=1e-3)
        for name in ("train/loss", "train/top1", "val/loss", "val/top1"):
            assert [p[name] for p in two["curves"]] == pytest.approx(
                [p[name] for p in one["curves"]], rel=1e-3
            )


class Signalled(Train):
    def step(self, step):
        super().step(step)
        if step.index == 6:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("damaged", "resumes_at"), [(False, 7), (True, 6)])
def test_resuming_gives_the_same_bits(tmp_path, caplog, damaged, resumes_at):
    course, curves = StepRange(12, 4, validate=20, keep_best=True), {"whole": {}, "resumed": {}}

    def engine(name):
        def record(values, step):
            curves[name] |= {(key, step): values[key] for key in values if key != "images_per_second"}

        config = EngineConfig(precision="fp32", checkpoint_seconds=0)
        return Engine(5, config=config, resume=tmp_path / name, record=record)

    expected = fit(seeded(convnet, dropout=0.3), engine("whole"), course=course)
    with pytest.raises(Interrupted, match="step 7"):
        fit(seeded(convnet, dropout=0.3), engine("resumed"), Signalled, course)
    if damaged:
        newest = max((tmp_path / "resumed").iterdir())
        newest.write_bytes(newest.read_bytes()[:1000])
    with caplog.at_level("INFO", "hyperprune"):
        found = fit(convnet(dropout=0.3), engine("resumed"), course=course)

    assert f"resumed at step {resumes_at}" in caplog.text
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert curves["resumed"] == curves["whole"]


def test_the_seed_decides_the_result():
    a, b, c = (fit(seeded(convnet, dropout=0.5), Engine(seed, config=FP32))["0.weight"] for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_the_best_epoch_is_kept():
    seen = []

    class Scripted(Train):
        def validate(self, batches):
            seen.append(self.module[0].weight.clone())
            labels = torch.arange(10)
            return statistics_of(torch.eye(10)[labels * (labels < [2, 9, 5][len(seen) - 1])], labels)

    weights = fit(seeded(convnet), task=Scripted, course=StepRange(12, 4, validate=20, keep_best=True))
    assert torch.equal(weights["0.weight"], seen[1]) and not torch.equal(seen[1], seen[2])


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_low_and_still_learns(precision, dtype):
    model, dtypes = seeded(convnet), set()
    hook = model[0].register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    fit(model, Engine(0, config=EngineConfig(precision=precision)), course=StepRange(40, 4))
    hook.remove()
    assert dtypes == {dtype} and model[0].weight.dtype == torch.float32
    assert scores_of(model.eval(), Blobs().batches("val", 30))["top1"] > 90


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(HyperpruneError, match="NaN"):
        fit(seeded(convnet, norm=False), lr=1e20)


def test_scores_equal_a_count_by_hand():
    data, model = Blobs(), seeded(convnet, classes=9).eval()
    scores = scores_of(model, data.batches("val", 13))
    places = [
        row.argsort(descending=True).tolist().index(y)
        for row, y in zip(model(data.images), data.labels, strict=True)
    ]
    assert scores["examples"] == 88
    assert scores["top1"] == pytest.approx(100 * sum(place == 0 for place in places) / 88)
    assert scores["top5"] == pytest.approx(100 * sum(place < 5 for place in places) / 88)


def test_distillation_follows_its_formula():
    batch, student, teacher = next(Blobs().feed(8, 0)), seeded(convnet), convnet().eval()
    p, q = (teacher(batch.inputs) / 3).softmax(1), (student(batch.inputs) / 3).softmax(1)
    soft = 9 * (p * (p / q).log()).sum(1).mean()
    torch.testing.assert_close(distillation(student(batch.inputs), teacher(batch.inputs), 3), soft)
    task = Train(
        student, Distillation(Classification(), teacher, 3, 0.25, 0.75), TrainConfig().resolved(88), 1
    )
    hard = F.cross_entropy(student(batch.inputs), batch.labels)
    torch.testing.assert_close(task.loss(batch)["loss"], 0.25 * soft + 0.75 * hard)

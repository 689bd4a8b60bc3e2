"""Which checkpoint a run ends with."""

import signal
from dataclasses import replace

import pytest
import torch

from hyperprune.config.training import EngineConfig, RetrainConfig
from hyperprune.engine.checkpoints import load_state, save_state
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.errors import HyperpruneError, Interrupted
from hyperprune.objectives.training import Train, steps_of
from toys import Blobs, classify, convnet, federation, seeded, statistics_of

FP32 = EngineConfig(precision="fp32", checkpoint_seconds=0)
EVEN, RARE = (72, 72), (97, 3)


def sums(sizes, hits):
    """Of two classes of these sizes. None stands for NaN logits."""
    labels = torch.arange(2).repeat_interleave(torch.tensor(sizes))
    right = torch.cat([torch.arange(size) < hit for size, hit in zip(sizes, hits or sizes, strict=True)])
    logits = torch.eye(2)[torch.where(right, labels, 1 - labels)] * (1 if hits else torch.nan)
    return statistics_of(logits, labels)


def kept(keep, sizes, script, engine=None, stop_at=None, fresh_cut=False):
    """The epoch whose weights remain, where `script` has the hits of the given network and of each epoch."""

    class Scripted(Train):
        def step(self, step):
            self.module.epoch += 1
            super().step(step)
            if self.module.epoch == stop_at:
                signal.raise_signal(signal.SIGTERM)

        def validate(self, batches):
            return sums(sizes, script[self.module.epoch])

    model, config = seeded(convnet), RetrainConfig(len(script) - 1, 8, keep=keep).resolved(8)
    model.register_buffer("epoch", torch.tensor(0))
    course = replace(steps_of(config, {"train": 8, "val": sum(sizes)}, given=True), fresh_cut=fresh_cut)
    step = (engine or Engine(0, config=FP32)).fit(
        classify(model, config, course.total, Scripted), Blobs(), course
    )
    assert step == model.epoch
    return step


@pytest.mark.parametrize(
    ("keep", "sizes", "script", "epoch", "said"),
    [
        ("best", EVEN, [(72, 72), (72, 71), (72, 0)], 0, "never improved"),
        ("best", EVEN, [(72, 72), (72, 72), (72, 72), (70, 70)], 2, None),
        ("best", EVEN, [(60, 60), None, None], 0, "never improved"),
        ("best", RARE, [(50, 1), (90, 3), (97, 0)], 1, None),
        ("best", (88, 12), [(40, 6), (70, 12), (88, 0)], 1, None),
        ("last", EVEN, [(72, 71), (72, 72), (71, 71)], 2, None),
        ("last", EVEN, [(72, 71), (66, 66), (65, 65)], 0, "never improved"),
        ("last", EVEN, [(36, 36), (70, 70), (45, 45)], 1, "ended badly"),
        ("last", EVEN, [(36, 36), (70, 70), None], 1, "ended badly"),
        ("last", RARE, [(97, 0), (95, 1), (97, 0)], 1, "ended badly"),
        ("last", EVEN, [(72, 0), (72, 0), (0, 72)], 2, "no better than always guessing"),
    ],
)
def test_the_epoch_that_is_kept(caplog, keep, sizes, script, epoch, said):
    assert kept(keep, sizes, script) == epoch
    assert said in caplog.text if said else not caplog.text
    assert ("retrain.lr" in caplog.text) == (said in ("never improved", "ended badly"))


@pytest.mark.parametrize(
    ("sizes", "script", "epoch"),
    [
        ((40, 41), [(39, 39), (37, 38), (38, 38)], 2),  # two examples behind
        ((40, 41), [(39, 39), (37, 37), (36, 37)], 0),  # four, but that is over a standard error
        ((1000, 1000), [(900, 900), (897, 898), (890, 890)], 0),  # within one, but five examples
    ],
)
def test_a_fresh_cut_does_not_undo_its_retraining_by_a_few_examples(sizes, script, epoch):
    assert kept("best", sizes, script, fresh_cut=True) == epoch
    assert kept("best", sizes, script) == 0


def test_training_fails_if_no_checkpoint_gives_finite_outputs():
    with pytest.raises(HyperpruneError, match=r"outputs became NaN(.|\n)*retrain\.lr.*retrain\.clip"):
        kept("best", EVEN, [None, None])


@pytest.mark.parametrize("stop_at", [2, 3])
@pytest.mark.parametrize(
    ("keep", "given", "epoch"), [("best", (72, 72), 0), ("last", (72, 72), 0), ("last", (50, 50), 1)]
)
def test_a_resumed_run_keeps_the_same_epoch(tmp_path, keep, given, epoch, stop_at):
    engine, script = Engine(0, config=FP32, resume=tmp_path), [given, (65, 65), (60, 60), (72, 0)]
    with pytest.raises(Interrupted):
        kept(keep, EVEN, script, engine, stop_at)
    assert kept(keep, EVEN, script, engine) == epoch


def test_a_best_epoch_that_was_saved_with_only_its_top1_is_scored_again(tmp_path):
    engine, script = Engine(0, config=FP32, resume=tmp_path), [(40, 40), (70, 70), (60, 60), (65, 65)]
    with pytest.raises(Interrupted):
        kept("best", EVEN, script, engine, stop_at=2)
    state = load_state(tmp_path)
    state["best"]["top1"] = state["best"].pop("scores")["top1"]
    save_state(tmp_path, 2, state)
    assert kept("best", EVEN, script, engine) == 1


@pytest.mark.parametrize("clients", [None, [30, 58]])
@pytest.mark.parametrize("val", [88, 0])
def test_ruined_weights_give_way_to_the_given_ones(clients, val):
    def fit(given, **settings):
        config = RetrainConfig(batch_size=22, optimizer="sgd", **settings).resolved(88)
        course = steps_of(config, {"train": 88, "val": val}, given)
        engine = Engine(0, config=FP32, federation=clients and federation(clients))
        engine.fit(classify(model, config, course.total), Blobs(), course)
        return {name: parameter.clone() for name, parameter in model.named_parameters()}

    model = seeded(convnet)
    trained = fit(False, epochs=8, lr=0.1)
    torch.testing.assert_close(fit(True, epochs=1, lr=300), trained, atol=0, rtol=0)


@pytest.mark.parametrize("accumulate", [8, 64])
def test_batch_norm_never_gets_one_example(accumulate):
    model, sizes = torch.nn.Sequential(seeded(convnet), torch.nn.BatchNorm1d(4)), []
    model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    config = RetrainConfig(1, 9, accumulate=accumulate).resolved(88)
    Engine(0, config=FP32).fit(classify(model, config, 1), Blobs(), StepRange(1, 1))
    assert sizes == [3, 2, 2, 2]

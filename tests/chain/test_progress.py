"""The estimate of a run, and the line that follows it, on a made-up pace and a made-up clock."""

import itertools
import re
import shlex
import time
from dataclasses import replace

import pytest

from hyperprune.cli import _parsers
from hyperprune.cli.examples import examples
from hyperprune.cli.run import config_from
from hyperprune.config.paths import recipes
from hyperprune.files import write_json, write_text
from hyperprune.plan.families import make_plan
from hyperprune.plan.pace import Pace
from hyperprune.stages import pace as measuring
from hyperprune.workflow.estimate import Estimate, duration, spoken
from hyperprune.workflow.progress import Progress

COUNTS = {"train": 1000, "val": 0, "test": 100, "unlabelled": 0, "trial": 384, "inference": 128}
PACE = Pace("cpu", 1, 0, 0, 0.01, 0, 0.001, 0, {"macs": 1e6, "params": 1e5, "size": 4e5}, 1, COUNTS, 0)


def plan_of(*words):
    return make_plan(config_from(list(words)))


def test_a_pass_is_split_into_a_fixed_part_and_one_for_each_example(monkeypatch):
    monkeypatch.setattr(measuring, "_seconds", lambda call: call())
    tried = []

    def seconds(batch):
        tried.append(batch)
        return 0.2 + 0.05 * batch

    assert measuring._line(seconds, 32, enough=0.5) == pytest.approx((0.2, 0.05))
    assert max(tried) == 8
    assert measuring._line(seconds, 4, enough=9) == pytest.approx((0, 0.15))  # large inputs get no more


def test_training_takes_time_by_its_examples_and_a_deeper_cut_takes_less():
    plan = plan_of("pretrain.epochs=5", "search.budgets=[macs=80%,macs=200K,speedup=5x]")
    work = {folder: Estimate(plan, PACE, 1).of(job) for folder, job in plan.jobs.items()}
    assert work["seed0/dense/pretrain"].loop == pytest.approx(5 * 1000 * 0.01, rel=0.15)
    assert work["seed0/dense/pretrain"].disk == 2 * 4e5
    mild, deep, goal = (
        work[f"seed0/hypernet-{each}/retrain"] for each in ("macs80", "macs200K", "speedup5x")
    )
    assert deep == pytest.approx(goal) and deep.loop < mild.loop / 2
    assert Estimate(plan, PACE, 4).of(plan.jobs["seed0/dense/pretrain"]).loop < 25


def test_decoding_adds_to_a_cpus_time_and_bounds_a_gpus():
    def pretraining(device, decoded, *words):
        plan = plan_of("pretrain.epochs=5", *words)
        pace = replace(PACE, device=device, decoded=decoded)
        return Estimate(plan, pace, 4).of(plan.jobs["seed0/dense/pretrain"]).loop

    assert pretraining("cpu", 0.1) - pretraining("cpu", 0) == pytest.approx(5000 * 0.1 / 4)
    assert pretraining("cuda", 0.001) == pretraining("cuda", 0)
    assert pretraining("cuda", 0.1) == pytest.approx(5000 * 0.1 / 4)
    assert pretraining("cuda", 0.1, "data.workers=1") == pytest.approx(5000 * 0.1)


@pytest.mark.parametrize("recipe", [name for name in recipes() if name.startswith("demo")])
def test_every_family_has_an_estimate_that_follows_the_pace(recipe):
    plan = plan_of(recipe)
    clients = 4 * ("federated" in recipe)
    quick, slow = (Estimate(plan, replace(PACE, trained=each, clients=clients), 1) for each in (0.01, 0.1))
    trained = [job for job in plan.jobs.values() if job.stage == "pretrain"]
    assert all(0 < 5 * quick.of(job).loop < slow.of(job).loop for job in trained)
    assert all(0 <= quick.of(job).seconds < 1e5 for job in plan.jobs.values())


@pytest.mark.parametrize(("cores", "slots", "expected"), [(1, 1, 11), (2, 2, 11), (2, 1, 7), (99, 1, 6)])
def test_jobs_run_side_by_side_as_far_as_cores_and_inputs_allow(cores, slots, expected):
    plan = plan_of("search.methods=[uniform,magnitude]")
    jobs = [job for job in plan.jobs.values() if job.stage != "prepare"]
    assert duration(jobs, dict.fromkeys(plan.jobs, 1), dict.fromkeys(plan.jobs, slots), cores) == expected


def test_times_are_rounded_to_what_an_estimate_can_know():
    said = [spoken(each) for each in (0, 12, 58, 100, 1000, 6000, 50_000)]
    assert said == ["5 s", "15 s", "1 min", "1.5 min", "17 min", "1.7 h", "14 h"]


def test_the_time_left_follows_the_pace_that_training_shows(tmp_path, capsys, monkeypatch):
    plan, ticks = plan_of("pretrain.epochs=100", "retrain.epochs=100"), itertools.count(1)
    monkeypatch.setattr(time, "time", lambda: now + next(ticks) / 1000)
    needs = {key: {"threads": 1} for key in [*plan.jobs, "retrain"]}
    progress, now = Progress(tmp_path, plan, [*plan.jobs.values()], needs, 1, redraw=False), 0
    prepare, pretrain = plan.jobs["prepare"], plan.jobs["seed0/dense/pretrain"]

    def said():
        progress.look()
        return capsys.readouterr().out

    write_text(tmp_path / prepare.alive, "")
    assert (said(), said()) == ("Stage 1 of 8: prepare\n", "")
    write_text(tmp_path / prepare.stamp, "")
    PACE.save(tmp_path / "prepare")
    write_text(tmp_path / pretrain.alive, "")
    (whole, left) = map(int, re.findall(r"about (\d+) min", text := said()))
    assert whole == left and text.endswith("left: seed0/dense/pretrain\n") and "Stage 2 of 8" in text

    now, expected = 1120, Estimate(plan, PACE, 1).of(pretrain).loop
    write_json(tmp_path / pretrain.progress, {"share": 0.5, "seconds": 2 * expected, "time": now}, 1)
    (left,) = re.findall(r"Stage 2 of 8, about (\d+) min left: seed0/dense/pretrain \(50%\)", said())
    assert int(left) == pytest.approx(2 * whole - expected / 60, rel=0.05)


@pytest.mark.parametrize("name", _parsers()[1])
def test_the_examples_in_help_are_commands_that_parse(name):
    lines = re.findall(r"^  hyperprune (.*)", examples(name).replace("\\\n", ""), re.M)
    assert lines and lines[0].split()[1] in _parsers()[1][name].format_help()
    for line in lines:
        command, *words = shlex.split(line.partition(" -- ")[0])
        assert command == name and _parsers()[1][name].parse_intermixed_args(words)

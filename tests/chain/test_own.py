"""The user's own class and pictures, from a folder outside the checkout."""

import os
import pty
import re
import runpy
import subprocess
import sys
import termios
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image

import hyperprune
from commands import ENVIRONMENT, command, rows_of
from hyperprune.plan.jobs import EVENTS

MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(),
            nn.Conv2d(64, 64, 3, 2), nn.ReLU(), nn.MaxPool2d(3),
        )
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(64 * 4, classes)

    def forward(self, x):
        return self.head(self.drop(self.body(x).view(x.size(0), -1)))  # this view fails channels-last

def build(num_classes):
    return Net(num_classes)

def broken(num_classes):
    return 1 / 0
"""
OWN = ["run", "data.source=my pictures", "model.name=my net.py:build", "--cores", "2"]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "my net.py").write_text(MODEL)
    random = np.random.default_rng(0)
    for channel, name in enumerate(("red", "grün", "=blue")):
        (tmp_path / "my pictures" / name).mkdir(parents=True)
        for i in range(30):
            pixels = random.integers(0, 128, (16, 16, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(tmp_path / "my pictures" / name / f"{i}.png")
    return tmp_path


def start(home, *arguments, **streams):
    words = [sys.executable, "-m", "hyperprune", *OWN, *arguments]
    return subprocess.Popen(words, cwd=home, env=ENVIRONMENT, **streams)


@pytest.mark.slow
def test_two_processes_prune_to_a_latency_table_with_progress_on_the_terminal(home):
    command("hyperprune", "profile", "my net.py:build", "--input", "3x16x16", "--classes", 3, cwd=home)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    settings = [
        "search.budgets=latency=90%",
        "latency.table=latency.json",
        "search.steps=20",
        "retrain.mode=scratch",
    ]
    run = start(home, *settings, "launch.processes=2", "engine.sync_bn=true", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # the terminal closes with the run
        while chunk := os.read(ours, 65536):
            screen += chunk
    assert run.wait() == 0, screen.decode()
    shown = [line.rpartition("\x1b[K")[2] for line in screen.decode().split("\r\n")]
    assert re.search(r"Stage 2 of 8, about .* left: seed0/dense/pretrain\r", screen.decode())
    assert shown[0].startswith("prepare: ") and not any(line.startswith("Stage") for line in shown)

    rows = rows_of(home / "results/run")
    assert rows["hypernet"]["macs"] < rows["dense"]["macs"] and rows["hypernet"]["top1"] > 80
    folder = home / "results/run" / rows["hypernet"]["model"]
    with pytest.raises(hyperprune.InputError, match="build=function"):
        hyperprune.load(folder)
    model = hyperprune.load(folder, build=runpy.run_path(home / "my net.py")["build"])
    assert type(model.net).__name__ == "Net" and model(torch.rand(5, 3, 16, 16)).shape == (5, 3)
    assert "\tgrün\t" in command("hyperprune", "predict", folder, home / "my pictures/grün/0.png")


@pytest.mark.slow
def test_a_teacher_of_the_users_class_gives_its_features(home):
    command("hyperprune", *OWN, "search.methods=[]", "pretrain.epochs=2", cwd=home)
    dense = home / "results/run" / rows_of(home / "results/run")["dense"]["model"]
    student = ["name=student", "search.methods=[]", "pretrain.epochs=0", "retrain.control=true"]
    taught = [f"retrain.distill.teacher={dense}", "retrain.distill.features=5", "retrain.epochs=1"]
    command("hyperprune", *OWN, *student, *taught, f"model.weights={dense}", cwd=home)
    assert "feature_error" in (home / "results/student/seed0/control/retrain" / EVENTS).read_text()


@pytest.mark.slow
def test_a_run_that_was_killed_goes_on_to_the_same_weights(home):
    settings = [
        "search.methods=[]",
        "pretrain.epochs=60",
        "launch.threads=1",
        "engine.checkpoint_seconds=0.2",
    ]
    run = start(home, *settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not list(home.glob("results/run/.state/work/seed0/dense/pretrain/*/state-*.pt")):
        assert run.poll() is None
        time.sleep(0.05)
    run.kill()
    run.wait()
    assert "resumed at step" in command("hyperprune", *OWN, *settings, cwd=home)
    weights = home / "results/run/seed0/dense/pretrain/model.safetensors"
    resumed = weights.read_bytes()
    weights.unlink()
    assert "resumed" not in command("hyperprune", *OWN, *settings, "--", "--until", "pretrain", cwd=home)
    assert weights.read_bytes() == resumed


def test_inspect_shows_groups_the_floor_and_what_stays_whole():
    output = command("hyperprune", "inspect", "resnet20", "--exclude", "layer1.0.*")
    assert "40,551,040 MACs, 269,722 parameters" in output and "8 prunable groups" in output
    groups, whole = output.split("Left whole")
    assert "layer3.2.conv1" in groups and "layer1.0.conv1" in whole and "Smallest reachable" in whole


def test_an_error_in_the_users_code_is_given_by_its_line(home):
    output = command("hyperprune", "inspect", "my net.py:broken", cwd=home, status=2)
    assert "my net.py, line 20: ZeroDivisionError" in output

"""Faster R-CNN and a user's own detector, from a folder to an ONNX file."""

import shutil

import pytest
import torch

import hyperprune
from commands import command, rows_of, unmanaged
from detection import others
from detection.boxed import boxed, trained
from detection.test_chain import COMMON, served

pytestmark = pytest.mark.slow
TRAINING = ["pretrain.epochs=30", "pretrain.lr=0.006", "retrain.epochs=6"]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(others.__file__, tmp_path)
    return boxed(tmp_path / "cells").parent


def checked(folder):
    for row in (rows := rows_of(folder / "results/cells")).values():
        assert row["ap50"] > 50 and [row["score"], row["ap50"]] == served(folder, row)
    return rows


@pytest.mark.parametrize(("name", "more"), [("rcnn", ",int8"), ("Own", "")])
def test_it_learns_from_scratch_and_is_pruned(folder, name, more):
    """A convolution's scores tie in INT8, and the order of so few pictures then moves mAP."""
    budget = ["search.budgets=[macs=35%]", f"search.levers=[width,depth,resolution{more}]"]
    unmanaged(*COMMON, f"model.name=others.py:{name}", *TRAINING, *budget, cwd=folder)
    rows = checked(folder)
    assert rows["hypernet"]["macs"] <= 0.35 * rows["dense"]["macs"]
    loaded = hyperprune.load(folder / "results/cells" / rows["hypernet"]["model"], getattr(others, name))
    assert loaded(torch.rand(1, 3, 48, 64))[0].keys() == {"boxes", "scores", "labels"}


def test_a_faster_rcnn_that_torchvision_trained_is_pruned_by_two_processes(folder):
    torch.manual_seed(0)
    torch.save(trained(others.rcnn(4), [1, 2, 3], 200).state_dict(), folder / "weights.pt")
    given = ["model.name=others.py:rcnn", "model.weights=weights.pt", "pretrain.epochs=0"]
    gently = ["search.budgets=[macs=75%]", "retrain.epochs=10", "retrain.lr=0.002"]
    launch = ["launch.processes=2", "launch.threads=2", "--cores", 2]
    command("hyperprune", "run", *COMMON, *given, *gently, *launch, cwd=folder)
    checked(folder)

import argparse
import enum
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from commands import unmanaged
from hyperprune import InputError
from hyperprune.models.weights import match_weights, read_weights
from toys import convnet, seeded


def matched(path, classes=4, **options):
    return match_weights(
        read_weights(path), convnet(classes, **options), lambda: convnet(classes + 1, **options), "w"
    )


def prefixed(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


class Settings(dict):
    pass


class Steps(list):
    pass


class Mode(enum.Enum):
    TRAIN = 1


def cluttered(weights):
    settings = Settings(steps=Steps([1, 2]), by_mode={Mode.TRAIN: {1, 2}}, seen=defaultdict(list, a=[b"x"]))
    settings.parent = settings["itself"] = settings
    optimiser = {"state": {0: {"exp_avg": weights["0.weight"] + 1}}, "param_groups": [{"params": [0]}]}
    others = {"args": argparse.Namespace(data=Path("x")), "best": np.float32(1), "loss": nn.BatchNorm1d(2)}
    return Settings(optimiser=optimiser, settings=settings, run=[{"latest": Settings(weights)}], **others)


SAVERS = {
    "among other objects": lambda w, path: torch.save(cluttered(w), path),
    "among other objects, in the old format": lambda w, path: torch.save(
        cluttered(w), path, _use_new_zipfile_serialization=False
    ),
    "in the newest pickle protocol": lambda w, path: torch.save(cluttered(w), path, pickle_protocol=5),
    "as parameters": lambda w, path: torch.save({k: nn.Parameter(t, False) for k, t in w.items()}, path),
    "in double precision": lambda w, path: torch.save({k: t.double() for k, t in w.items()}, path),
    "plain": lambda w, path: torch.save(w, path),
    "safetensors under another suffix": lambda w, path: save_file(w, path),
    "old format": lambda w, path: torch.save(
        {"state_dict": prefixed("module.", w)}, path, _use_new_zipfile_serialization=False
    ),
    "compiled and wrapped": lambda w, path: torch.save({"model": prefixed("module._orig_mod.", w)}, path),
    "lightning": lambda w, path: torch.save({"state_dict": prefixed("model.", w), "epoch": 3}, path),
    "with arguments": lambda w, path: torch.save(
        {
            "model": w,
            "args": argparse.Namespace(lr=1, data=Path("x")),
            "best": np.float64(0.9),
            "all": np.ones(2),
        },
        path,
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_checkpoints_are_read_as_people_save_them(tmp_path, saver):
    weights = seeded(convnet).state_dict()
    SAVERS[saver](weights, tmp_path / "w.pt")
    torch.testing.assert_close(dict(matched(tmp_path / "w.pt")), dict(weights), atol=0, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_does_not_run(tmp_path, zipped):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    content = {"model": convnet().state_dict(), "extra": Writes()}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    assert "model.0.weight" in read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "written").exists()


def test_a_head_of_another_size_is_left_out_with_a_notice(tmp_path, caplog):
    torch.save(weights := convnet(1000).state_dict(), tmp_path / "w.pt")
    assert weights.keys() - matched(tmp_path / "w.pt").keys() == {"9.weight", "9.bias"}
    assert "9.weight, 9.bias" in caplog.text


def test_any_other_mismatch_lists_the_keys(tmp_path):
    weights = convnet(widths=(12, 21)).state_dict() | {"stray": torch.ones(1)}
    del weights["0.bias"], weights["1.num_batches_tracked"]
    torch.save(weights, tmp_path / "w.pt")
    with pytest.raises(InputError) as error:
        matched(tmp_path / "w.pt")
    for line in (
        "3.weight: [21, 12, 3, 3] given, [20, 12, 3, 3] needed",
        "9.weight",
        "0.bias: missing",
        "stray",
    ):
        assert line in str(error.value)
    assert "num_batches_tracked" not in str(error.value)


@pytest.mark.parametrize("damage", ["whole model", "truncated", "empty", "text"])
def test_an_unusable_file_is_named(tmp_path, damage):
    path = tmp_path / "w.pt"
    torch.save(convnet(), path)
    content = {
        "whole model": path.read_bytes(),
        "truncated": path.read_bytes()[:900],
        "empty": b"",
        "text": b"<html>",
    }
    path.write_bytes(content[damage])
    with pytest.raises(InputError, match=r"w\.pt.*state_dict\(\)"):
        read_weights(path)


@pytest.mark.parametrize(
    ("key", "value", "flaw"),
    [("0.weight", "nan", "NaN"), ("9.bias", "-inf", "inf"), ("1.running_var", "-0.5", "a negative variance")],
)
def test_unsound_values_are_named(tmp_path, key, value, flaw):
    weights = convnet().state_dict()
    weights[key].view(-1)[1] = float(value)
    torch.save(weights, tmp_path / "w.pt")
    with pytest.raises(InputError, match=f"{key}: holds {flaw}\n.*earlier checkpoint") as error:
        matched(tmp_path / "w.pt")
    assert "model.name" not in str(error.value)


def test_a_run_asks_which_set_to_take_and_takes_it(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n\ndef build(num_classes):\n"
        "    return nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten(), nn.Linear(4, num_classes))\n"
    )
    raw, averaged = (
        nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten(), nn.Linear(4, 7)).state_dict() for _ in range(2)
    )
    torch.save({"raw": raw, "ema": cluttered(averaged)}, tmp_path / "w.pt")
    settings = ["name=a", "model.name=net.py:build", "model.weights=w.pt", "search.methods=[]"]
    settings += ["latency.runtime=pytorch", "data.mean=0", "data.std=1"]
    assert "model.weights_key=raw" in unmanaged(*settings, cwd=tmp_path, until="prepare", status=2)
    unmanaged(*settings, "model.weights_key=ema", cwd=tmp_path, until="prepare")
    taken = load_file(tmp_path / "results/a/prepare/model.safetensors")
    assert torch.equal(taken["0.weight"], averaged["0.weight"])


class Masked(nn.Linear):
    def __init__(self, note=None):
        super().__init__(2, 2)
        self.note = note
        self.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_masks_and_extra_state_are_taken(tmp_path):
    torch.save({"model": Masked({"scale": [1, 2.5]}).state_dict()}, tmp_path / "w.pt")
    net = Masked()
    net.load_state_dict(match_weights(read_weights(tmp_path / "w.pt"), net, Masked, "w"))
    assert net.note == {"scale": [1, 2.5]} and net.mask[0, 1] == -torch.inf

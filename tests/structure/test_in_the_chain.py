"""A user's model with a closure and gradient checkpointing, through the stages."""

import torch
from safetensors.torch import load_file

from commands import unmanaged

NETS = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Plain(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 6, 3), nn.Sequential(nn.Conv2d(6, 8, 1, 2), nn.GroupNorm(1, 8))
        self.head = nn.Linear(14, classes)

    def both(self, x):
        return (early := self.first(x)), self.second(early)

    def forward(self, x):
        return self.head(torch.cat([maps.amax((2, 3)) for maps in self.both(x)], 1))

class Tangled(Plain):
    def __init__(self, classes):
        super().__init__(classes)
        self.first.register_forward_hook(lambda _, __, output: setattr(self, "early", output))

    def both(self, x):
        late = checkpoint(self.second, checkpoint(self.first, x, use_reentrant=True), use_reentrant=False)
        return self.early, late

def plain(num_classes):
    return Plain(num_classes)

def tangled(num_classes):
    return Tangled(num_classes)
"""
SHORT = ["data.source=digits", "data.limit=200", "pretrain.epochs=3", "search.steps=4", "retrain.epochs=1"]


def test_it_gives_what_the_plain_model_gives(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    weights = []
    for name in ("plain", "tangled"):
        unmanaged(*SHORT, f"model.name=nets.py:{name}", f"name={name}", cwd=tmp_path, until="evaluate")
        (folder,) = (tmp_path / "results" / name).rglob("retrain/model.onnx")
        weights.append(load_file(folder.with_name("model.safetensors")))
    torch.testing.assert_close(*weights)


def test_a_function_may_return_the_same_network_each_time(tmp_path):
    (tmp_path / "nets.py").write_text(f"{NETS}\nNET = Plain(10)\ndef build(num_classes): return NET\n")
    unmanaged(*SHORT, "model.name=nets.py:build", cwd=tmp_path, until="evaluate")
    (folder,) = tmp_path.rglob("retrain/model.onnx")
    assert load_file(folder.with_name("model.safetensors"))["head.weight"].shape[1] < 14

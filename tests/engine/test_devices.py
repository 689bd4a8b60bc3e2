import pytest
import torch

from hyperprune.engine.hardware import join
from hyperprune.errors import InputError

GRANTS = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")


@pytest.fixture(autouse=True)
def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    for name in GRANTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", init)


@pytest.mark.parametrize(("name", "value"), list(zip(GRANTS, ("0", "0,1", "0", "2"), strict=True)))
def test_granted_gpus_that_cuda_cannot_use_stop_the_job(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=rf"{name}={value}.*driver.*too old.*engine\.device=cpu"):
        join("auto")
    assert join("cpu").device.type == "cpu"


@pytest.mark.parametrize("visible", [None, "", "-1", "NoDevFiles"])
def test_a_machine_without_gpus_just_runs(monkeypatch, visible):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert join("auto").device.type == "cpu"


def test_a_build_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(InputError, match=r"is cuda.*built without it"):
        join("cuda")

"""What the engine does for a GPU's sake."""

import logging
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from federated import jobs
from gpu import throughput
from gpu.residuals import in_colour
from hyperprune.accelerators import no_tf32
from hyperprune.engine import federation, hardware, kernels
from hyperprune.engine.loop import StepRange
from hyperprune.errors import InputError
from hyperprune.models.model import Card, Model
from hyperprune.objectives.teacher import Teacher
from hyperprune.plan.jobs import Job
from hyperprune.protocols import Replica
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.stages.job import _explain
from hyperprune.store.folder import save_model
from hyperprune.store.onnx_data import write_onnx
from toys import Blobs, classify, convnet, seeded

POOLINGS = {
    "positional": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "module": torch.nn.AvgPool2d(3, 2, (0, 1), count_include_pad=False),
    "keywords": lambda x: F.avg_pool2d(input=x, kernel_size=2, padding=1),
    "one axis": lambda x: F.avg_pool1d(x.flatten(2), 3, 1, 1),
}


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize("name", POOLINGS)
def test_a_padded_pooling_has_the_gradient_that_it_has_on_the_cpu(gpu, name, channels):
    def gradient(x):
        with kernels.sound_kernels(x.device):
            pooled = POOLINGS[name](x.requires_grad_())
        return torch.autograd.grad(pooled.square().sum(), x)[0].cpu()

    x = torch.randn(2, 6, 6, channels).permute(0, 3, 1, 2)
    torch.testing.assert_close(gradient(x.to(gpu)), gradient(x.contiguous()))


def test_the_pretend_gpu_refuses_what_a_real_one_would(pretend_gpu):
    with pretend_gpu() as gpu:
        there, here = torch.ones(2, 3, 4, 4, device=gpu, requires_grad=True), torch.ones(4)
        gru = torch.nn.GRU(4, 4).to(gpu).eval()
        for wrong in (
            lambda: there + here,
            lambda: there.detach().numpy(),
            lambda: there.pin_memory(),
            lambda: here[there.long()],
            lambda: torch.rand(2, device=gpu, generator=torch.Generator()),
            lambda: gru(there[0])[0].sum().backward(),
            lambda: POOLINGS["module"](there.to(memory_format=torch.channels_last)).sum().backward(),
        ):
            with pytest.raises((RuntimeError, TypeError)):
                wrong()
        assert torch.empty(2, pin_memory=True).is_pinned() and not here.is_pinned()


@pytest.mark.parametrize(
    ("holder", "switch", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cudnn.rnn, "fp32_precision", "ieee"),
    ],
    ids=["default", "old", "new", "contradicting"],
)
def test_tf32_goes_off_and_comes_back_whichever_switch_the_user_set(holder, switch, value):
    def precisions():
        cudnn = torch.backends.cudnn
        return [each.fp32_precision for each in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)]

    usual = getattr(holder, switch)
    setattr(holder, switch, value)
    try:
        before = precisions()
        with no_tf32():
            assert "tf32" not in precisions()
        assert precisions() == before and getattr(holder, switch) == value
    finally:
        setattr(holder, switch, usual)


def test_the_others_wait_for_hours_while_the_first_process_works_alone(pretend_gpu, monkeypatch):
    asked = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pretend_gpu(), monkeypatch.context() as patch:
        patch.setattr(
            torch.distributed, "init_process_group", lambda name, **more: asked.update({name: more})
        )
        patch.setattr(torch.distributed, "get_rank", lambda: 0)
        patch.setattr(torch.distributed, "get_world_size", lambda: 2)
        hardware.join("auto"), hardware.join("cpu")
    assert min(asked[backend]["timeout"] for backend in ("nccl", "gloo")) >= timedelta(hours=6)


@pytest.mark.parametrize(
    ("problem", "fix"),
    [
        ("no kernel image is available for execution on the device", "Install a PyTorch that suits"),
        ("CUDA-capable device(s) is/are busy or unavailable", "choose another with CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_cannot_compute_stops_the_job_at_once(pretend_gpu, monkeypatch, problem, fix):
    def ones(*_, **__):
        raise RuntimeError(f"CUDA error: {problem}")

    with pretend_gpu(), pytest.raises(InputError, match=f"cannot use the Pretend GPU.*{fix}"):
        monkeypatch.setattr(torch, "ones", ones)
        hardware.join("auto")


def test_a_full_gpu_is_explained():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    message = _explain(Job("retrain", "seed0/small/retrain", {}, {}, "key"), Path("log"), error)
    assert "ran out of memory" in message and "retrain.accumulate" in message


def test_averaging_is_timed_with_the_gpus_queue_empty(gpu, monkeypatch):
    """On this clock, only waiting for the GPU takes time, and as long as the steps and sums in its queue."""
    now = SimpleNamespace(seconds=0, queued=0)

    def synchronise(_):
        now.seconds, now.queued = now.seconds + now.queued, 0

    def keep(rounds, client, own=federation.Rounds._keep):
        now.queued += 1
        own(rounds, client)

    model, engine = seeded(convnet).to(gpu), jobs.engine(replica=Replica(device=gpu))
    model.register_forward_hook(lambda *_: setattr(now, "queued", now.queued + 1000))
    for source in map(engine.federation.clients.source, range(3)):
        source.images, source.labels = source.images.to(gpu), source.labels.to(gpu)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", synchronise)
        patch.setattr(federation, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
        patch.setattr(federation.Rounds, "_keep", keep)
        engine.fit(classify(model, jobs.training(), 4), None, StepRange(4, 4))
    assert engine.federation.traffic.seconds == 2 * 3  # rounds and clients


@pytest.fixture
def taught(tmp_path):
    card = Card("net.py:build", {}, [*"abcd"], [3, 8, 8], [0] * 3, [1] * 3, {})
    save_model(model := Model(seeded(in_colour, 4), card).eval(), tmp_path)
    write_onnx(to_onnx(model, model.example()), tmp_path)
    return model


@pytest.mark.parametrize("built", [True, False])
def test_a_teacher_of_the_users_class_runs_on_the_gpu_if_it_can(taught, gpu, tmp_path, built, monkeypatch):
    notices, images = [], Blobs().images
    monkeypatch.setattr(logging.getLogger("hyperprune"), "warning", lambda *words: notices.append(words))
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    teacher = Teacher(tmp_path, [*"abcd"], gpu, in_colour if built else None)
    assert (teacher.runtime is None) == built and bool(notices) != built
    logits = teacher(images.to(gpu))
    assert logits.device == gpu
    torch.testing.assert_close(logits.cpu(), taught(images), rtol=0, atol=1e-2)


def test_an_onnx_teacher_takes_the_runtimes_cuda_provider(taught, gpu, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.InferenceSession.set_providers", lambda _, given: asked.extend(given))
    Teacher(tmp_path, [*"abcd"], gpu)
    assert asked == [("CUDAExecutionProvider", {"device_id": gpu.index}), "CPUExecutionProvider"]


def test_throughput_beside_a_plain_loop(ranks, tmp_path, capsys):
    """It is printed, never judged. The pretend GPU's figures mean nothing, so its sizes are tiny."""
    for case in throughput.CASES if ranks.real else [throughput.Case("convnet", 8, 4, 2)]:
        ours, plain = ranks.call(1, throughput.measure, case, tmp_path / case.model)
        assert ours.images == plain.images == case.batch * case.steps and ours.device == plain.device
        assert ours.device.startswith("cuda")
        if ranks.real:
            with capsys.disabled():
                print(f"\n{throughput.described(case, ours, plain)}")

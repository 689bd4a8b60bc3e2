"""A short run of every family on the GPU, in which each job that trains is stopped once and resumed."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import hyperprune
from gpu.worker import ROOT
from hyperprune.plan.jobs import EVENTS, Plan
from hyperprune.tracking.events import read_events

FAMILIES = {
    "channels": """
data: {source: digits, limit: 96}
model: {name: convnet}
pretrain: {epochs: 2, lr: 0.05}
search: {methods: [hypernet, {name: cotrain, start_epoch: 1}], steps: 4, recalibrate: 2}
retrain: {epochs: 2}
""",
    "methods": """
data: {source: digits, limit: 96, cache_mb: 0}
model: {name: convnet}
engine: {precision: fp16, sync_bn: true, deterministic: true}
pretrain: {epochs: 2, lr: 0.05, accumulate: 2, clip: 5, save_every: 1}
search: {methods: [logits, magnitude, uniform, nested], budgets: [latency=90%], steps: 4, recalibrate: 2}
retrain: {epochs: 2, mode: scratch, cutout: 0.3, optimizer: lars, control: true}
latency: {runtime: pytorch}
""",
    "photos": """
data: {source: photos, image_size: [24, 32], store_mb: 0, cache_mb: 0, augment: [crop, flip]}
model: {name: convnet}
pretrain: {epochs: 2, batch_size: 8}
search: {methods: [magnitude], budgets: [size=100kB], levers: [width, int8], recalibrate: 2}
retrain: {epochs: 2, batch_size: 8}
""",
    "goals": """
data: {source: digits, limit: 64, image_size: 16}
model: {name: "residuals.py:build"}
pretrain: {epochs: 2, lr: 0.05}
search: {methods: [hypernet], budgets: [speedup=1.2x], steps: 4, recalibrate: 2}
retrain: {epochs: 2}
""",
    "federated": """
extends: demo_federated
data: {limit: 160}
federated: {clients: 3, local_steps: 2, retrain: adaptive, device_budgets: {device1: macs=30%}}
pretrain: {epochs: 2}
search: {methods: [hypernet], steps: 3, recalibrate: 2}
retrain: {epochs: 2}
""",
    "federated_cotrain": """
extends: demo_federated
data: {limit: 160}
federated: {clients: 3, local_steps: 2, participation: 0.5, average_optimizer: false}
pretrain: {epochs: 2, optimizer: adamw}
search: {methods: [{name: cotrain, start_epoch: 1}], steps: 3, recalibrate: 2}
retrain: {epochs: 2}
""",
    "darts": """
extends: demo_darts
data: {limit: 64}
model: {space: {width: 4, depth: 3}}
pretrain: {epochs: 2, batch_size: 32}
search: {supernet_width: 2, recalibrate: 1}
retrain: {epochs: 2}
""",
    "oneshot": """
extends: demo_oneshot
data: {limit: 64}
model: {space: {width: 8, stage_widths: [8, 16], stage_depths: [1, 2], head: 16}}
pretrain: {epochs: 2}
search: {budgets: [macs=80%], queries: 3, steps: 4, recalibrate: 1, ranked_paths: 3}
retrain: {epochs: 2}
""",
    "nb201": """
data: {source: digits, limit: 64}
model: {name: nb201, space: {width: 4, depth: 1}}
pretrain: {epochs: 2, batch_size: 32}
search: {methods: [{name: darts, start_epoch: 1, unrolled: exact}], budgets: [latency=90%], recalibrate: 1}
retrain: {epochs: 2}
""",
    "own_supernet": """
data: {source: digits, limit: 64}
model: {name: "supernets.py:Net"}
pretrain: {epochs: 2, lr: 0.05}
search:
  methods: [{name: darts, start_epoch: 1, unrolled: difference}, {name: oneshot, sampler: sng, paths: guided}]
  queries: 3
  recalibrate: 1
  ranked_paths: 3
retrain: {epochs: 2}
""",
    "simclr": """
extends: demo_slimmable
data: {limit: 96}
slimmable: {widths: [0.5]}
pretrain: {epochs: 2, batch_size: 48}
retrain: {epochs: 2}
""",
    "moco": """
extends: demo_slimmable
data: {limit: 96}
slimmable: {widths: [0.5]}
pretrain: {task: mocov2, epochs: 2, batch_size: 16}
probe: {solver: closed_form}
""",
    "slimmable": """
extends: demo_slimmable
data: {limit: 96}
slimmable: {widths: [0.5]}
pretrain: {task: mocov3, epochs: 2, batch_size: 48}
retrain: {mode: finetune, epochs: 2}
""",
    "video": """
extends: demo_video
data: {limit: 16, image_size: 16}
model: {name: "residuals.py:in_colour"}
video: {segments: 2}
pretrain: {epochs: 2, batch_size: 8}
search: {steps: 3, recalibrate: 1}
retrain: {epochs: 2, batch_size: 8}
""",
    "busy_quiet": """
extends: demo_video
data: {limit: 8, image_size: 16}
video: {model: busy_quiet, segments: 2, full_resolution: true, crops: 3}
pretrain: {epochs: 2, batch_size: 4}
search: {methods: []}
""",
    "flow": """
extends: demo_video
data: {limit: 8, image_size: 16}
model: {name: convnet}
video: {model: tsn, input: tvl1, segments: 1}
pretrain: {epochs: 2, batch_size: 4}
search: {methods: []}
""",
}
QUICK = {
    *((family, 2) for family in ("channels", "federated", "oneshot", "simclr")),
    *((family, 1) for family in ("goals", "darts", "own_supernet", "video")),
}
CASES = [
    pytest.param(family, count, marks=[pytest.mark.slow] * ((family, count) not in QUICK))
    for family in FAMILIES
    for count in (1, 2)
]


def write_photos(folder):
    random = np.random.default_rng(0)
    for number in range(60):
        (own := folder / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 128, (*random.integers(70, 100, 2), 3), np.uint8)
        pixels[..., number % 3] += 127
        Image.fromarray(pixels).save(own / f"{number}.jpg")


def run_of(ranks, folder, family, processes, interrupted=True):
    if ranks.real and torch.cuda.device_count() < processes:
        pytest.skip("needs two GPUs")
    if ranks.real and processes > 1 and (family, processes) not in QUICK:
        pytest.skip("is left to the pretend GPU, to save time")
    folder.mkdir(exist_ok=True)
    for file in ("gpu/residuals.py", "nas/supernets.py"):
        shutil.copy(ROOT / "tests" / file, folder)
    if "source: photos" in FAMILIES[family]:
        write_photos(folder / "photos")
    (folder / "family.yaml").write_text(FAMILIES[family])
    (folder / "gpu.yaml").write_text(
        f"extends: family.yaml\nname: gpu\nengine: {{device: cuda}}\nlaunch: {{processes: {processes}}}\n"
    )
    return ranks.chain(folder / "gpu.yaml", interrupted)


@pytest.mark.parametrize(("family", "processes"), CASES)
def test_a_family_runs_and_resumes(ranks, tmp_path, family, processes):
    run, resumed = run_of(ranks, tmp_path, family, processes)
    plan = Plan.load(run)
    jobs = [job for job in plan.jobs.values() if job.stage not in ("prepare", "report")]
    assert {job.folder for job in jobs if job.stage == "pretrain"} <= set(resumed)
    assert "ran on cpu in fp32; peak memory" in (run / plan.jobs["prepare"].log).read_text()
    for job in jobs:
        log, events = (run / job.log).read_text(), read_events(run / job.folder / EVENTS)
        noted = {name: value for event in events for name, value in event.get("values", {}).items()}
        on_gpu = plan.device_of(job) == "cuda"
        assert noted["device"].startswith("cuda (") if on_gpu else noted["device"] == "cpu"
        assert noted["peak_memory_mb"] > 100 and ("peak_gpu_memory_mb" in noted) == on_gpu
        assert re.search(rf"ran on {re.escape(noted['device'])} in {noted['precision']}; peak memory \d", log)
        assert ("resumed at step" in log) == (job.folder in resumed)
        assert ("deterministic kernels" in log) == (on_gpu and "deterministic" in FAMILIES[family])
        if job.stage == "pretrain":
            assert noted["precision"] in ("bf16", "fp16") and noted["processes"] == processes
    for variant in plan.variants:
        for row in json.loads((run / variant.jobs[-1] / "metrics.json").read_text())["rows"]:
            assert 0 <= row["top1"] <= 100 and row["latency_ms"] > 0
            if ".py:" not in FAMILIES[family]:
                model = hyperprune.load(run / row["model"])
                assert model(model.example()).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["channels", "federated"])
def test_a_resumed_run_ends_with_the_weights_of_an_undisturbed_one(ranks, tmp_path, family):
    if ranks.real:
        pytest.skip("some of CUDA's kernels do not repeat their bits")

    def weights(interrupted):
        run, _ = run_of(ranks, tmp_path / str(interrupted), family, 2, interrupted)
        return {path.relative_to(run): path.read_bytes() for path in run.glob("seed0/**/model.safetensors")}

    assert (undisturbed := weights(False)) and weights(True) == undisturbed

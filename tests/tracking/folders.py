"""Run folders made by hand, with figures that a test can predict."""

import math
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from hyperprune.config.budget import Budget
from hyperprune.config.schema import Config
from hyperprune.files import digest, write_json, write_text
from hyperprune.plan.jobs import EVENTS, Job, Plan, Variant
from hyperprune.tracking.events import EventLog

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)
CLASSES = ["<b>cat</b>", "=1+1", "dog"]
COMMIT = "0123456789abcdef0123456789abcdef01234567"


def plan_run(run: Path, methods=("hypernet",), budgets=("macs=50%",), seeds=(0,), epochs=3, tolerance=1.0):
    """Save a plan. `epochs` is retraining's, so changing it changes the keys from there on."""
    jobs, variants = {}, []

    def add(folder, *settings):
        inputs = {"model": list(jobs)[-1]} if folder.endswith("/evaluate") else {}
        train = {"epochs": epochs, "optimizer": "adamw", "schedule": "cosine"}
        values = {"train": train} if folder.endswith("/retrain") else {}
        jobs[folder] = Job(folder.rpartition("/")[2], folder, inputs, values, digest([folder, settings]))
        return folder

    write_text(run / jobs[add("prepare")].stamp, "")
    for seed in seeds:
        folder = f"seed{seed}/dense"
        own = [add(f"{folder}/pretrain"), add(f"{folder}/evaluate")]
        variants.append(Variant("tiny", "dense", None, seed, folder, own))
        for index, method in enumerate(methods):
            for budget in budgets:
                folder = f"seed{seed}/method{index}-{budget.replace('=', '').rstrip('%')}"
                own = [add(f"{folder}/search"), add(f"{folder}/export")]
                own += [add(f"{folder}/retrain", epochs), add(f"{folder}/evaluate", epochs)]
                variants.append(Variant("tiny", method, budget, seed, folder, own))
    jobs["report"] = Job("report", "report", {}, {"tolerance": tolerance}, digest(sorted(jobs)))
    config = asdict(Config(name=run.name, seeds=list(seeds)))
    del config["tracking"]
    config["report"]["tolerance"] = tolerance
    config["model"]["name"], config["data"]["source"], config["retrain"]["epochs"] = "tiny", "digits", epochs
    plan = Plan(config, jobs, variants)
    plan.save(run)
    return plan


def begin(run: Path, job: Job) -> EventLog:
    (run / job.staged).mkdir(parents=True, exist_ok=True)
    log = EventLog(run / job.staged / EVENTS)
    log.params({"stage": job.stage, "train.lr": 0.1})
    log.tags({"mlflow.source.git.commit": COMMIT, "parent_checkpoint": "earlier"})
    return log


def finish(run: Path, plan: Plan, variant: Variant, job: Job, groups=3, **figures):
    """Complete one job. Accuracy is 90 + seed, less a point for each 25% of the cost that is cut."""
    log, staged = begin(run, job), run / job.staged
    share = Budget.parse(variant.budget).ceiling(1) if variant.budget else 1.0
    top1 = 90 + variant.seed - 4 * (1 - share)
    if job.stage in ("pretrain", "retrain"):
        for epoch in range(1, plan.config["retrain"]["epochs"] + 1):
            log.metrics({"train/loss": 1 / epoch, "val/top1": top1 - 8 / epoch}, step=10 * epoch)
        _write_model(staged)
    elif job.stage == "search":
        for step in (5, 10, 15):
            log.metrics({"search/loss": 5 / step, "search/cost_ratio": share + 1 / step}, step)
        widths = [{"name": f"layers.{index}.conv", "width": 16 * (1 + index % 4)} for index in range(groups)]
        kept = [group | {"kept": math.ceil(group["width"] * share) - variant.seed % 2} for group in widths]
        write_json(staged / "structure.json", {"kept": {}, "groups": kept}, 1)
    elif job.stage == "evaluate":
        row = {"member": None, "top1": top1, "top5": 99.0, "val_top1": top1 + 1, "examples": 360}
        row |= {"macs": int(2_000_000 * share), "params": int(50_000 * share), "model": variant.jobs[-2]}
        row |= {"latency_ms": 2 * share, "dense_latency_ms": 2.0} | figures
        log.metrics({"top1": row["top1"]})
        write_json(staged / "metrics.json", {"rows": [row]}, 1)
    log.end("FINISHED")
    (staged / job.stamp.name).touch()
    shutil.rmtree(run / job.folder, ignore_errors=True)
    (run / job.folder).parent.mkdir(parents=True, exist_ok=True)
    staged.rename(run / job.folder)
    shutil.rmtree(run / job.work)


def finish_all(run: Path, plan: Plan, **options) -> Plan:
    for variant in plan.variants:
        for job in map(plan.jobs.get, variant.jobs):
            if not (run / job.stamp).exists():
                finish(run, plan, variant, job, **options)
    return plan


def _write_model(folder: Path):
    nodes = [
        helper.make_node("Flatten", ["input"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["n", 1, 2, 2])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", 3])],
        [numpy_helper.from_array(WEIGHTS, "weights")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    save(model, folder / "model.onnx")
    write_json(folder / "model.json", {"input_shape": [1, 2, 2], "classes": CLASSES}, 1)

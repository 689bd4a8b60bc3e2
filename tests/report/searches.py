"""Folders of architecture searches, made by hand."""

from dataclasses import asdict

import numpy as np

from hyperprune.config.schema import Config
from hyperprune.files import write_json
from hyperprune.plan.jobs import EVENTS, Job, Plan, Variant
from hyperprune.tracking.events import EventLog

OPTIONS = {
    "darts": ["none", "max_pool_3x3", "avg_pool_3x3", "skip_connect"]
    + [f"{kind}_conv_{size}" for kind in ("sep", "dil") for size in ("3x3", "5x5")],
    "nb201": ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"],
    "mobile": ["skip", "mb3_k3", "mb6_k5"],
}
EDGES = {
    "darts": [f"{cell} {i}→{j}" for cell in ("normal", "reduce") for j in range(2, 6) for i in range(j)],
    "nb201": [f"{i}→{j}" for j in range(1, 4) for i in range(j)],
    "mobile": [f"layer {index}" for index in range(21)],
}


def genotype(space, seed):
    random, options = np.random.default_rng(seed), OPTIONS[space]
    if space == "darts":
        return {
            cell: [
                [[str(random.choice(options[1:])), int(i)] for i in random.permutation(node)[:2]]
                for node in range(2, 6)
            ]
            for cell in ("normal", "reduce")
        }
    if space == "nb201":
        nodes = ("|".join(f"{random.choice(options)}~{i}" for i in range(node)) for node in range(1, 4))
        return {"cell": "+".join(f"|{node}|" for node in nodes)}
    return {"layers": [str(random.choice(options)) for _ in EDGES[space]]}


def history(space, method):
    """Candidate i is `genotype(space, i)`, with 30 - i thousand parameters and a top-1 of 80 - i."""
    shape = (5, len(EDGES[space]), len(OPTIONS[space]))
    weights = np.exp(np.random.default_rng(0).normal(0, 0.2, shape).cumsum(0))
    candidates = [
        {"genotype": genotype(space, i), "top1": 80 - i, "macs": 1_000_000, "params": 30_000 - 1000 * i}
        for i in range(12)
    ]
    return {
        "edges": EDGES[space],
        "options": OPTIONS[space],
        "steps": [0, 10, 20, 30, 40],
        "weights": (weights / weights.sum(2, keepdims=True)).tolist(),
        "candidates": candidates[::-1] if method == "oneshot" else [],
        "ceiling": {"resource": "params", "amount": 32_000},
    }


def searched(run, space, variants, seeds=(0,)):
    """Finish a run of (method, budget) pairs. Seed s finds `genotype(space, s)`, of 1 + s million MACs."""
    jobs, planned = {}, []
    for seed in seeds:
        for index, (method, budget) in enumerate(variants):
            folder, own = f"seed{seed}/method{index}", 0 if method == "given" else seed
            stages = ["pretrain"] * (method == "oneshot") + ["search", "export", "retrain", "evaluate"]
            for stage in stages:
                job = jobs[f"{folder}/{stage}"] = Job(stage, f"{folder}/{stage}", {}, {}, "key")
                (run / job.folder).mkdir(parents=True)
                (run / job.stamp).touch()
            cost = {"macs": 1_000_000 * (1 + own), "params": 30_000 - 1000 * own}
            structure = {"space": space, "genotype": genotype(space, own), "budget": budget, "groups": []}
            structure["costliest"] = {"macs": 4_000_000, "params": 100_000}
            write_json(run / folder / "search" / "structure.json", structure | cost, 1)
            if method not in ("random", "given"):
                write_json(run / folder / "search" / "history.json", history(space, method), 1)
                log = EventLog(run / folder / "search" / EVENTS)
                for step in (1, 2):
                    log.metrics({"search/cost_ratio": 1 / step, "search/skips": step}, step)
                log.end("FINISHED")
            row = {"member": None, "top1": 90 + seed - index, "val_top1": 91, "examples": 360}
            row |= {"latency_ms": 2.0, "dense_latency_ms": None, "model": f"{folder}/retrain"}
            write_json(run / folder / "evaluate" / "metrics.json", {"rows": [row | cost]}, 1)
            planned.append(Variant(space, method, budget, seed, folder, [f"{folder}/{s}" for s in stages]))
    return Plan(asdict(Config(name=run.name, seeds=list(seeds))), jobs, planned)

"""Federated run folders made by hand, with figures that a test can predict."""

import json
import math
from pathlib import Path
from statistics import fmean

import numpy as np

from hyperprune.files import write_json
from hyperprune.plan.jobs import EVENTS, Plan
from hyperprune.tracking.events import EventLog
from tracking.folders import finish_all, plan_run

NAMES = ("=cmd()", "<script>x</script> $\\y^$", "007", "")


def federated_run(run: Path, names=NAMES, classes=3, groups=3, own_budgets=None, **options) -> Plan:
    """Client i scores 2 * (i % 4) points above the shared network, whose cost is 80% of dense.

    `own_budgets` maps a client's index to the share of the dense cost that it keeps in every pruned variant.
    """
    plan = plan_run(run, **options)
    plan.config["federated"] = {"clients": len(names), "partition": "iid", "shared_budget": "macs=80%"}
    plan.save(run)
    finish_all(run, plan, groups=groups)
    generator = np.random.default_rng(0)
    mixes = generator.dirichlet([0.5] * classes, len(names))
    counts = {"train": 1200, "val": 10, "test": 90}
    clients = [
        {"name": name, "counts": counts, "labels": generator.multinomial(1200, mix).tolist()}
        for name, mix in zip(names, mixes, strict=True)
    ]
    about = {"classes": [f"class {index}" for index in range(classes)], "clients": clients}
    about |= {"shape": [1, 2, 2], "counts": counts, "preprocess": {}, "mean": [0.5], "std": [0.25]}
    about["augmentation"] = {"padding": 0, "min_area": None, "flip": False}
    (run / "prepare" / "data").mkdir(parents=True)
    write_json(run / "prepare" / "data" / "data.json", about, 1)
    for variant in plan.variants:
        rows = _rows(rows_in(run, variant)[0], variant, names, groups, own_budgets or {})
        write_json(run / variant.jobs[-1] / "metrics.json", {"rows": rows}, 1)
        log = EventLog(run / variant.jobs[-2] / EVENTS)
        for step in (10, 20, 30):
            scores = {"val/mean_top1": 90 - 50 / step, "val/worst_top1": 80 - 50 / step}
            log.metrics(scores | {"federated/averaging_share": 0.1}, step)
        log.end("FINISHED")
    return plan


def rows_in(run, variant):
    return json.loads((run / variant.jobs[-1] / "metrics.json").read_text())["rows"]


def change_rows(run, variant, change):
    """`change` alters the list of rows in place."""
    change(rows := rows_in(run, variant))
    write_json(run / variant.jobs[-1] / "metrics.json", {"rows": rows}, 1)


def _rows(pooled, variant, names, groups, own_budgets):
    def network(share):
        cost = {"macs": int(2_000_000 * share), "params": int(50_000 * share), "latency_ms": 2 * share}
        if not variant.budget:
            return pooled | cost | {"member_budget": None}
        widths = {f"layers.{i}.conv": math.ceil(16 * (1 + i % 4) * share) for i in range(groups)}
        return pooled | cost | {"member_budget": f"macs={share:.0%}", "widths": widths}

    devices = []
    for index, name in enumerate(names):
        share = own_budgets.get(index, pooled["macs"] / 2_000_000) if variant.budget else 1
        own = {"member": f"device{index}", "client": name, "model": f"{pooled['model']}/device{index}"}
        own |= {"top1": pooled["top1"] + 2 * (index % 4), "examples": 90, "bytes_sent": 1_000_000}
        devices.append(network(share) | own)
    scores = [device["top1"] for device in devices]
    shared = network(0.8 if variant.budget else 1) | {
        "mean_client_top1": fmean(scores),
        "worst_client_top1": min(scores),
        "pooled_client_top1": fmean(scores) + 0.5,
        "val_mean_client_top1": fmean(scores) + 1,
        "bytes_sent": 1_234_000_000,
        "communication_seconds": 12.5,
    }
    return [shared, *devices]

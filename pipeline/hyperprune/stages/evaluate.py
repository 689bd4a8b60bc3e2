"""Accuracy, cost and latency of the files to ship. No other stage reads the test split."""

import logging
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from hyperprune.config.levers import INT8
from hyperprune.config.schema import LatencyConfig
from hyperprune.engine.federation import over_clients
from hyperprune.engine.replicas import merged
from hyperprune.engine.scores import added, measure, scored
from hyperprune.files import digest, read_json, write_json
from hyperprune.plan.jobs import FORMAT, TRAFFIC, Job, Plan
from hyperprune.plan.settings import Evaluate
from hyperprune.protocols import Forward, Metrics
from hyperprune.stages.accuracy import UNPERSONALISED, WHOLE, accuracy, of_clients, of_device, standing, told
from hyperprune.stages.attribution import ORDER, in_between, optional, save_profile
from hyperprune.stages.checks import scores_on
from hyperprune.stages.context import Context
from hyperprune.stages.exposure import seen_splits
from hyperprune.stages.predictions import predict_pictures
from hyperprune.stages.shipping import described, forward_of, shipped
from hyperprune.stages.timing import Baseline, inputs_for
from hyperprune.store.members import Member, read_members
from hyperprune.structure import count_cost

log = logging.getLogger("hyperprune")
Scores = dict[str, dict[str, float]]  # by split
_TIMED_TOGETHER = 10


def evaluate(context: Context, settings: Evaluate) -> None:
    save_rows(context, picture_rows(context, settings.latency))


def picture_rows(context: Context, latency: LatencyConfig) -> list[dict[str, Any]]:
    def scores(forward: Forward, split: str, folder: Path) -> dict[str, float]:
        if split == "test":
            return predict_pictures(context, forward, folder)
        return scores_on(context, forward, context.batches(split))

    return rows_of(context, latency, scores)


def _forward(context: Context, latency: LatencyConfig, member: str | None, role: str = "model") -> Forward:
    """What is scored is what is timed."""
    if latency.runtime == "onnxruntime" and (file := shipped(context.input(role) / (member or ""))):
        return forward_of(file, latency.batch_size)
    return context.model(role, member)


def save_rows(context: Context, rows: list[dict[str, Any]]) -> None:
    if context.leads:
        context.record({name: value for name, value in rows[0].items() if type(value) in (int, float)})
        write_json(context.output / "metrics.json", {"rows": rows}, FORMAT)


def rows_of(
    context: Context, latency: LatencyConfig, scores_of: Callable[[Forward, str, Path], dict[str, float]]
) -> list[dict[str, Any]]:
    """Only the first process gets them. `scores_of` takes a split, and a folder for the member's files."""
    members, objective = read_members(context.input("model")), context.objective()
    splits = [split for split in ("val", "test") if context.data.info.counts[split]]
    scores: dict[str | None, Scores] = {}
    sums: dict[int, dict[str, Metrics]] = {}  # by client, then by split or other kind of score
    for member in members:
        if member.client is None:
            model = _forward(context, latency, member.name)
            scores[member.name] = {
                split: scores_of(model, split, _output(context, member)) for split in splits
            }
        else:
            sums[member.client] = _of_device(context, latency, member, splits)
    seen = _seen_splits(context)
    if not context.leads:
        return []

    for member in members:
        if member.client is not None:
            scores[member.name] = {
                kind: scored(objective, [each]) for kind, each in sums[member.client].items()
            }
    rows = [_row(context, member, scores[member.name], scores[members[0].name]) for member in members]
    costs = _costs(context, latency, members)
    rows = [row | costs[digest(member.cut)] for row, member in zip(rows, members, strict=True)]
    rows[0] |= {"seen_splits": seen} if seen else {}
    if sums:
        joint = {kind: over_clients(objective, [each[kind] for each in sums.values()]) for kind in sums[0]}
        _add_federation(context, rows, joint)
    for row in rows[:1] if sums else rows[1:] or rows:
        whose = f"{row['member']}: " if row["member"] else ""
        log.info("%s%s, %.3g ms", whose, told(objective.metric, scores[row["member"]]), row["latency_ms"])
    return rows


def _of_device(
    context: Context, latency: LatencyConfig, member: Member, splits: list[str]
) -> dict[str, Metrics]:
    """Its statistics on its client's shares, and on the whole test split. The network goes to the data."""
    objective, model, own = context.objective(), _forward(context, latency, member.name), member.client
    assert own is not None

    def on(forward: Forward, split: str, client: int) -> Metrics:
        return measure(
            objective, forward, context.images.client(client).batches(split, context.inference_batch)
        )

    parts = {}
    if own in context.hosted:
        parts = {split: on(model, split, own) for split in splits if split != "test"}
        if UNPERSONALISED in context.job.inputs:
            parts[UNPERSONALISED] = on(_forward(context, latency, member.name, UNPERSONALISED), "test", own)
    shares = merged({client: on(model, "test", client) for client in context.hosted}, context.replica)
    return merged(parts, context.replica) | {"test": shares[own], WHOLE: added(shares.values())}


def _seen_splits(context: Context) -> list[str]:
    """The dense network's evaluation finds this out for all variants."""
    inputs = context.job.inputs
    return seen_splits(context) if inputs.get("dense") == inputs["model"] and context.weights_given else []


def _row(context: Context, member: Member, scores: Scores, whole: Scores) -> dict[str, Any]:
    metric, folder = context.objective().metric, _folder(context, member.name)
    row = {
        "member": member.name,
        **accuracy(metric, scores, whole),
        "model": str(folder),
        **described(folder),
    }
    if member.client is None:
        row |= standing(metric, scores, context.data.info.classes)
    else:
        row |= of_device(metric, scores)
    if context.data.info.clients:
        row["member_budget"] = member.budget
    return row | ({"widths": member.widths} if member.widths else {})


def _folder(context: Context, member: str | None) -> Path:
    return context.input("model") / (member or "")


def _output(context: Context, member: Member) -> Path:
    return context.output / (member.name or "")


def _costs(context: Context, latency: LatencyConfig, members: list[Member]) -> dict[str, dict[str, Any]]:
    """For each distinct cut, the network's size and latency, which its weights do not change."""
    folders = {digest(member.cut): _folder(context, member.name) for member in reversed(members)}
    baseline = Baseline(context, latency)
    times, gains = {baseline.folder: baseline.ms}, {}
    if len(levers := _levers(context)) > 1:
        with optional("What each lever did"):
            own = context.input("model")
            *steps, times[own] = baseline.time([*in_between(context, latency, levers), baseline.call(own)])
            ratios = (before / after for before, after in pairwise([baseline.ms, *steps, times[own]]))
            gains[own] = {"lever_speedups": dict(zip(levers, ratios, strict=True))}
    untimed = [folder for folder in folders.values() if folder not in times]
    for start in range(0, len(untimed), _TIMED_TOGETHER):
        some = untimed[start : start + _TIMED_TOGETHER]
        times |= zip(some, baseline.time([baseline.call(folder) for folder in some]), strict=True)
    costs = {}
    for key, folder in folders.items():
        model, ms = context.load(folder), times[folder]
        cost = count_cost(model, model.example())
        costs[key] = {
            "macs": cost.macs,
            "params": cost.params,
            **baseline.figures(ms),
            **gains.get(folder, {}),
        }
        for member in members:
            if member.client is None and digest(member.cut) == key:
                save_profile(inputs_for(context, model), folder, latency, ms, _output(context, member))
    return costs


def _levers(context: Context) -> list[str]:
    """Those that the network uses, in the order in which they are credited."""
    jobs = map(context.plan.jobs.__getitem__, _ancestors(context.plan, context.job))
    if not (search := next((job for job in jobs if job.entry == "channels:search"), None)):
        return []
    used = {*read_json(Path(search.folder, "structure.json"), 2).get("levers", ())} - {INT8}
    used.add(str(described(context.input("model"))["precision"]))
    return [lever for lever in ORDER if lever in used]


def _add_federation(context: Context, rows: list[dict[str, Any]], scores: Scores) -> None:
    (shared, *devices), metric = rows, context.objective().metric
    paths = [Path(folder, TRAFFIC) for folder in _ancestors(context.plan, context.job)]
    traffic = [read_json(path, FORMAT) for path in paths if path.exists()]
    for i, (row, client) in enumerate(zip(devices, context.data.info.clients, strict=True)):
        row |= {"client": client.name, "bytes_sent": sum(each["bytes"][i] for each in traffic)}
    shared |= standing(metric, scores, context.data.info.classes)  # the devices are what is put to use
    shared |= of_clients(metric, scores) | {
        "bytes_sent": sum(row["bytes_sent"] for row in devices),
        "communication_seconds": sum(each["seconds"] for each in traffic),
    }
    mean, worst = (format(scores["test"][f"{kind}_{metric.key}"], metric.form) for kind in ("mean", "worst"))
    whole = format(scores[WHOLE][f"mean_{metric.key}"], metric.form)
    log.info(
        "clients' %s: mean %s, worst %s; on the whole test split, mean %s", metric.label, mean, worst, whole
    )


def _ancestors(plan: Plan, job: Job) -> set[str]:
    """The jobs that the weights and the structure came through."""
    parents = {job.inputs[role] for role in ("model", "search") if role in job.inputs}
    return parents.union(*(_ancestors(plan, plan.jobs[parent]) for parent in parents))

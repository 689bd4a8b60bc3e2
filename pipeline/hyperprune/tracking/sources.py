"""Reading from a run folder what MLflow should show. Imports no MLflow."""

import statistics
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperprune.config.paths import STATE
from hyperprune.files import read_json, write_text
from hyperprune.plan.jobs import EVENTS, Job, Plan, Variant
from hyperprune.tracking.events import Event, read_events

_ACCURACIES = (  # what the rows of release 0.1 hold, which do not say
    {"name": "top1", "key": "top1", "label": "top-1"},
    {"name": "mean_class", "key": "mean_class_top1", "label": "mean class accuracy"},
)
_HEADLINE = ("speedup", "latency_ms", "macs", "params")


@dataclass(frozen=True)
class Attempt:
    """The events of one result of a job, finished or not."""

    job: Job
    events: list[Event]
    finished: bool

    @property
    def id(self) -> str:
        return self.events[0]["id"]

    @property
    def status(self) -> str:
        return self.events[-1]["status"] if self.events[-1]["event"] == "end" else "RUNNING"


def attempts_of(run: Path, job: Job) -> list[Attempt]:
    """The job's finished result, then the one being made. A forced rerun has both."""
    found: dict[str, Attempt] = {}
    # Staged first: a result that is renamed between the two reads is then seen twice, not missed.
    for folder, finished in ((job.staged, False), (Path(job.folder), True)):
        with suppress(FileNotFoundError):
            if (not finished or (run / job.stamp).exists()) and (
                events := read_events(run / folder / EVENTS)
            ):
                found[events[0]["id"]] = Attempt(job, events, finished)
    return sorted(found.values(), key=lambda attempt: not attempt.finished)


def activity(run: Path, plan: Plan) -> list[tuple[Path, int, int]]:
    """Changes whenever there is something new to deliver. Costs a few `stat` calls for each job."""
    seen = []
    for job in plan.jobs.values():
        for path in (job.staged / EVENTS, job.stamp):
            with suppress(FileNotFoundError):
                status = (run / path).stat()
                seen.append((path, status.st_size, status.st_mtime_ns))
    return seen


def folder_id(run: Path) -> str:
    """Tells this run folder from others of the same name that share the store. Call under the lock."""
    path = run / STATE / "folder-id"
    if not path.exists():
        write_text(path, uuid.uuid4().hex)
    return path.read_text()


def rows_of(run: Path, variant: Variant) -> list[dict[str, Any]]:
    """The variant's evaluation: a row for each of its members."""
    return read_json(run / variant.jobs[-1] / "metrics.json", 1)["rows"]


def file_of(run: Path, row: Mapping[str, Any]) -> dict[str, Any]:
    """What the row says of its file to ship. Rows of earlier releases are of their folder's float32 file."""
    if "onnx" in row:
        return {name: row[name] for name in ("precision", "size_bytes", "onnx")}
    file = f"{row['model']}/model.onnx"
    if not (row["model"] and (run / file).exists()):
        return {"precision": "fp32", "size_bytes": None, "onnx": None}
    return {"precision": "fp32", "size_bytes": (run / file).stat().st_size, "onnx": file}


def metrics_of(rows: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """Descriptions of the objective's metric, and of those that are shown beside it."""
    return rows[0].get("metrics", _ACCURACIES)


def is_client(row: Mapping[str, Any]) -> bool:
    """Whether the row is of a client's own network, scored on that client's share."""
    return row.get("client") is not None


def figures_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """An evaluation as metrics: every number of its rows. A member's are named like `device3/macs`."""
    figures: dict[str, float] = {}
    for row in rows:
        prefix = f"{row['member']}/" if row["member"] else ""
        names: Iterable[str] = row
        if is_client(row):  # there may be hundreds
            key = metrics_of(rows)[0]["key"]
            names = key, f"whole_{key}", "macs", "predicted_ms", "predicted_speedup"
        figures |= {prefix + name: row[name] for name in names if type(row.get(name)) in (int, float)}
    if costs := [row["macs"] for row in rows if is_client(row)]:
        figures["mean_client_macs"] = statistics.fmean(costs)
    return figures


def headline_of(run: Path, rows: Sequence[Mapping[str, Any]], row: Mapping[str, Any]) -> dict[str, float]:
    """The few figures by which one picks a model. Rows of release 0.1 lack some, but hold what gives them."""
    key, size = metrics_of(rows)[0]["key"], file_of(run, row)["size_bytes"]
    derived = {"score": row.get(key), "val_score": row.get(f"val_{key}"), "size_bytes": size}
    derived["size_mb"] = size and size / 1e6
    if row.get("dense_latency_ms") and row.get("latency_ms"):
        derived["speedup"] = row["dense_latency_ms"] / row["latency_ms"]
    figures = derived | {name: row[name] for name in (*derived, *_HEADLINE) if name in row}
    return {name: value for name, value in figures.items() if value is not None}


def identity_of(variant: Variant) -> dict[str, Any]:
    values = {name: getattr(variant, name) for name in ("network", "method", "budget", "seed")}
    return {name: value for name, value in values.items() if value is not None} | variant.settings


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat

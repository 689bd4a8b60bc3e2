"""`summary.json` and `summary.csv`: a row for each variant and seed, for programs and spreadsheets."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hyperprune.config.sweep import spelt
from hyperprune.files import inert, write_json, write_text
from hyperprune.plan.jobs import BEST
from hyperprune.report.choice import Choice
from hyperprune.report.remarks import remarks
from hyperprune.report.results import Results

FORMAT = 1
_BY_CLASS = ("class_scores", "class_counts", "val_class_scores", "val_class_counts")  # no cell can hold these


def _columns(results: Results) -> list[str]:
    key, *beside = (metric.key for metric in results.metrics)

    def found(*names: str) -> list[str]:
        return [name for name in names if any(name in row for _, row in results.rows)]

    return [
        *("network", "method", "budget", *found("settings"), "seed", "member"),
        *(key, *found("top5"), f"val_{key}", "examples"),
        *("macs", "params", "latency_ms", "model", "run_id", "dense_latency_ms", "speedup"),
        *("metric", "score", "val_score", "precision", "size_bytes", "onnx"),
        *found("score_low", "score_high"),
        *(("levers", "blocks", "blocks_kept", "input_size") if results.has_levers else ()),
        *found(*beside, *(f"val_{each}" for each in beside), "beats_guessing", "val_beats_guessing"),
        *found("client", "member_budget"),
        *found(*(f"{kind}_client_{key}" for kind in ("mean", "worst", "pooled", "val_mean"))),
        *found(*(f"whole_{each}" for each in (key, *beside)), f"unpersonalised_{key}"),
        *found(
            *(f"{which}_{kind}_{key}" for kind in ("whole", "unpersonalised") for which in ("mean", "worst"))
        ),
        *found("predicted_ms", "predicted_speedup", "predicted_on"),
        *found("bytes_sent", "communication_seconds"),
        *found(*(f"{kind}_{each}" for kind in ("client", "val_client") for each in beside)),
    ]


def write_summary(
    run: Path, results: Results, choice: Choice | None, run_ids: Mapping[str, str], store: str
) -> None:
    """`run_ids` is by variant folder, and `store` is the tracking URI without its credentials."""
    columns = _columns(results)
    rows = [
        {name: row.get(name) for name in columns} | {"run_id": run_ids.get(folder)}
        for folder, row in results.rows
    ]
    sheet = io.StringIO()
    csv.writer(sheet).writerows([columns, *(map(_cell, row.items()) for row in rows)])
    write_text(run / "summary.csv", sheet.getvalue())
    for row, (_, whole) in zip(rows, results.rows, strict=True):
        row |= {name: whole[name] for name in _BY_CLASS if name in whole}
    content: dict[str, Any] = {"rows": rows, "choice": None, "best": None, "tracking_uri": store}
    content |= {"choice": _stored(choice), "best": _best(choice)} if choice else {}
    content |= {"untested_classes": results.lacking("test"), "remarks": remarks(results)}
    write_json(run / "summary.json", content, FORMAT)


def _cell(entry: tuple[str, Any]) -> Any:
    name, value = entry
    if name == "settings":
        return inert(spelt(value))
    joint = "x" if name == "input_size" else " "
    return inert(joint.join(map(str, value)) if isinstance(value, list) else value)


def _best(choice: Choice) -> dict[str, Any]:
    """Which row `best/` is a copy of."""
    row = choice.row
    file = row["onnx"] and f"{BEST}/{Path(row['onnx']).name}"
    named = {
        name: row[name] for name in ("method", "budget", "settings", "seed", "member", "model") if name in row
    }
    return named | {"onnx": file, "qualifies": choice.qualifies}


def _stored(choice: Choice) -> dict[str, Any]:
    """It names a variant only if that qualifies."""
    return {
        "method": choice.entry.method if choice.qualifies else None,
        "budget": choice.entry.budget if choice.qualifies else None,
        **(
            {"settings": choice.row["settings"] if choice.qualifies else None}
            if "settings" in choice.row
            else {}
        ),
        "resource": choice.resource,
        "metric": choice.metric,
        "tolerance": choice.tolerance,
        "reason": choice.reason,
    }

"""`report.html`: one file that needs no network and runs no script."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hyperprune.config.data import GENERATED_SHAPES
from hyperprune.plan.jobs import CONFIDENT
from hyperprune.report import federated_table, settings, table, time_spent
from hyperprune.report.choice import Choice
from hyperprune.report.class_scores import by_class
from hyperprune.report.classes import losses
from hyperprune.report.gallery import strips
from hyperprune.report.metric import capital
from hyperprune.report.plots import Plot
from hyperprune.report.recommendation import recommend
from hyperprune.report.remarks import remarks
from hyperprune.report.results import Entry, Results, Spread
from hyperprune.report.searches import by_network
from hyperprune.report.table import Cell
from hyperprune.tracking.sharing import without_paths


def render(config: dict[str, Any], results: Results, choice: Choice | None, plots: Sequence[Plot]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    templates.filters["channels"] = lambda kept: table.spread_cell(
        Spread.of(kept), lambda _: int(len(kept) > 1)
    )
    templates.filters["by_network"] = by_network
    templates.filters["lever"] = lambda name: "INT8" if name == "int8" else capital(name)
    templates.filters["ms"] = lambda ms, most: f"{ms:.{table.milliseconds(most)}f}"
    layout = federated_table if results.clients else table
    headings, body = _table(results)
    used = settings.by_section(results.settings)
    used["report"] = {"tolerance": [Cell(settings.shown(config["report"]["tolerance"]))]} if choice else {}
    return templates.get_template("page.html").render(
        config=without_paths(config),
        results=results,
        choice=choice,
        best=recommend(results, choice) if choice else None,
        plots=plots,
        generated=GENERATED_SHAPES,
        headings=headings,
        top5=results.has("top5"),
        groups=federated_table.groups(results),
        remarks=remarks(results),
        caption=layout.caption(results),
        lines=list(zip(results.entries, body, strict=True)),
        models=config.get("sweep", {}).get("model.name")
        and dict.fromkeys(row["network"] for _, row in results.rows),
        clients=federated_table.client_lines(results),
        settings={section: used[section] for section in config if used.get(section)},
        **_before_and_after(results, choice),
    )


def _table(results: Results) -> tuple[list[str], list[list[Cell]]]:
    """The score and the speed-up come first, where a phone shows them."""
    if results.clients:
        speedups = [
            Cell(f"{ratio:.2f}x" if ratio else "-") for ratio in map(results.speedup, results.entries)
        ]
        return [], [
            [first, *rest] for first, rest in zip(speedups, federated_table.body(results), strict=True)
        ]
    headings = table.headings(results)[1:]
    leading = (results.metric.heading(), "Speed-up", "Latency ms")
    order = sorted(range(len(headings)), key=lambda i: (*leading, headings[i]).index(headings[i]))
    return [headings[i] for i in order], [[line[i] for i in order] for line in table.body(results)]


def _with_pruned(results: Results, entries: list[Entry]) -> list[Entry]:
    """Where none of them is pruned, as when INT8 alone is recommended, the best on validation joins them."""
    pruned = [each for each in results.entries if each.budget and results.dense_of(each) in entries]
    if not pruned or any(each.budget for each in entries):
        return entries
    return [*entries, max(pruned, key=lambda each: each.mean("val_score") or 0)]


def _before_and_after(results: Results, choice: Choice | None) -> dict[str, Any]:
    """Of the dense and the recommended network, with the latter's seed, as far as the run has them."""
    dense = results.dense_of(choice.entry) if choice else results.dense
    compared = [each for each in dict.fromkeys([dense, choice.entry if choice else None]) if each]
    seed = (choice.row if choice else results.entries[0].rows[0])["seed"]
    profiled = [entry for entry in compared if seed in entry.profiles]
    profiles = [entry.profiles[seed] for entry in profiled]
    *before, after = [entry.confusions.get(seed) for entry in compared] or [None]
    columns = list(dict.fromkeys([*compared, *results.entries]))
    return {
        "class_columns": columns,
        "class_lines": {split: by_class(results, columns, split) for split in ("test", "val")},
        "strips": strips(_with_pruned(results, compared), seed),
        "confident": CONFIDENT,
        "profiled": profiled,
        "times": {"part": time_spent.by_part(profiles), "kind of operator": time_spent.by_operator(profiles)}
        if profiles
        else {},
        "against_dense": any(before),
        "subject": compared[-1] if after else None,
        "losses": losses(results.classes, after, before[0] if before else None) if after else [],
    }

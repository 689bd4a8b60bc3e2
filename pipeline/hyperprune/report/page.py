"""`report.html`: one file that needs no network and runs no script."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hyperprune.report import federated_table, table
from hyperprune.report.choice import Choice
from hyperprune.report.plots import Plot
from hyperprune.report.remarks import remarks
from hyperprune.report.results import Results, Spread
from hyperprune.report.searches import by_network
from hyperprune.tracking.sources import flatten, shown_config


def render(config: dict[str, Any], results: Results, choice: Choice | None, plots: Sequence[Plot]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    templates.filters["setting"] = lambda v: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
    templates.filters["channels"] = lambda kept: table.spread_cell(
        Spread.of(kept), lambda _: int(len(kept) > 1)
    )
    templates.filters["by_network"] = by_network
    layout = federated_table if results.clients else table
    config = shown_config(config)
    general = {name: value for name, value in config.items() if not isinstance(value, dict)}
    sections = {name: flatten(value) for name, value in config.items() if isinstance(value, dict)}
    return templates.get_template("page.html").render(
        config=config,
        results=results,
        choice=choice,
        plots=plots,
        headings=table.headings(results),
        top5=results.has("top5"),
        groups=federated_table.groups(results),
        remarks=remarks(results),
        caption=layout.caption(results),
        lines=list(zip(results.entries, layout.body(results), strict=True)),
        pruned=[entry for entry in results.entries if entry.kept],
        clients=federated_table.client_lines(results),
        settings={"run": general} | sections,
    )

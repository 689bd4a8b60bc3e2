"""The tables of a federated run: a line for each variant, and one for each client."""

from collections.abc import Callable
from functools import partial

from hyperprune.config.budget import short
from hyperprune.report import table
from hyperprune.report.choice import Choice
from hyperprune.report.metric import Metric, capital
from hyperprune.report.results import Client, Entry, Results
from hyperprune.report.table import Cell, share_cell, spread_cell

WIDTH = 120
# Figures in the order in which they lose their asides, when a terminal's line is too long.
_SPARED = ("params", "shared_macs", "shared", "by_class", "pooled", "whole", "latency", "worst", "macs")
_DROPPED = ("params", "time", "sent", "shared_macs")  # after that, these go; the page keeps them
_TIMES = " Here is measured on this machine; predicted is the speed-up by the devices' own latency tables."
_ALIKE = 1.1  # devices whose costs lie within this ratio are shown by their mean


def groups(results: Results) -> dict[str, dict[str, str]]:
    """The headings by figure, under the heading that they share."""
    metric, by_class = results.metrics[0], {"by_class": "By class"} if _has_by_class(results) else {}
    whole = {"whole": "Whole"} if results.has(f"whole_{metric.key}") else {}
    scores = {"mean": "Mean", "worst": "Worst", "pooled": "Pooled", **by_class, **whole}
    costs = {"macs": "MACs", "params": "Params", "latency": "Latency ms"}
    if results.has("predicted_ms"):
        costs |= {"latency": "Here ms", "predicted": "Predicted"}
    return {
        metric.heading("clients'"): scores,
        "Devices' networks": costs,
        "Shared net": {"shared": capital(metric.label), "shared_macs": "MACs"},
        "Communication": {"sent": "Sent", "time": "Time"},
    }


def _has_by_class(results: Results) -> bool:
    return any(each.name == "mean_class" for each in results.beside)


def body(results: Results) -> list[list[Cell]]:
    """Each entry's figures, in the order of the headings."""
    lines = (_cells(results, entry) for entry in results.entries)
    return [[line[figure] for figure in _headings(results)] for line in lines]


def _headings(results: Results) -> dict[str, str]:
    return {figure: name for names in groups(results).values() for figure, name in names.items()}


def _cells(results: Results, entry: Entry) -> dict[str, Cell]:
    dense = results.dense_of(entry)
    whole = {figure: dense.mean(figure) if dense else None for figure in ("macs", "params")}
    key, cell = results.metrics[0].key, partial(spread_cell, decimals=results.metric.decimals)
    return {
        **{kind: cell(entry.spread(f"{kind}_client_{key}")) for kind in ("mean", "worst", "pooled")},
        "whole": cell(entry.spread(f"mean_whole_{key}")),
        "by_class": cell(entry.deployed(results.metrics[-1].key)),
        **{
            figure: _range(entry, figure, short) or share_cell(entry.deployed_mean(figure), cost)
            for figure, cost in whole.items()
        },
        "latency": _latency(entry, results.speedup(entry)),
        "predicted": _predicted(entry),
        "shared": cell(entry.spread(key)),
        "shared_macs": share_cell(entry.mean("macs"), whole["macs"]),
        "sent": Cell(_bytes(entry.mean("bytes_sent"))),
        "time": Cell(_duration(entry.mean("communication_seconds"))),
    }


def caption(results: Results) -> str:
    """What the figures are."""
    count, examples = len(results.clients), results.rows[0][1]["examples"]
    by_class = ", and by class is the mean of that over the classes" if _has_by_class(results) else ""
    whole = "Whole is the devices' mean when each is scored on the whole test split. "
    return (
        f"{count:,} client{'s' * (count > 1)}, each with its own network and test share; "
        f"{table.over_seeds(results)}. Pooled is over all their examples{by_class}. "
        f"{whole * ('whole' in _headings(results))}"
        f"The shared network is scored on all {examples:,} test {results.metric.examples}. "
        "Devices' costs are their mean, or their "
        f"range where they differ by over {_ALIKE - 1:.0%}. Communication covers every stage of a variant."
        + _TIMES
        * results.has("predicted_ms")
    )


def as_text(results: Results, choice: Choice | None) -> str:
    rows, headings = [_cells(results, entry) for entry in results.entries], _headings(results)
    label = min(max(len(entry.label) for entry in results.entries), 30) + 2
    for count in range(len(_SPARED) + len(_DROPPED) + 1):
        bare, gone = _SPARED[:count], _DROPPED[: max(0, count - len(_SPARED))]
        shown = [figure for figure in headings if figure not in gone]
        figures = [[headings[figure] for figure in shown]]
        figures += [[row[each].value if each in bare else str(row[each]) for each in shown] for row in rows]
        sizes = dict(zip(shown, table.column_sizes(figures), strict=True))
        if label + sum(sizes.values()) + 2 * len(sizes) <= WIDTH:
            break
    lines = table.lay_out(results, choice, figures, WIDTH)
    spans = {
        group: sum(sizes.get(name, -2) + 2 for name in names) - 2 for group, names in groups(results).items()
    }
    banner = "  ".join(_banner(group, span) for group, span in spans.items() if span > 0).rjust(len(lines[0]))
    notes = table.notes(caption(results), results, choice, WIDTH)
    return "\n".join([banner.rstrip(), *lines, *notes]) + "\n"


def client_lines(results: Results) -> list[tuple[Client, list[Cell]]]:
    """Each client, with a cell for each variant that has devices."""
    entries, metric = [entry for entry in results.entries if entry.devices], results.metrics[0]
    return [(each, [_device(e.devices[each.member], metric) for e in entries]) for each in results.clients]


def _banner(group: str, span: int) -> str:
    return f" {group} ".center(span, "-") if span >= len(group) + 4 else group[:span].center(span)


def _device(device: Entry, metric: Metric) -> Cell:
    cost, budget = share_cell(device.mean("macs"), None), device.rows[0].get("member_budget")
    score = spread_cell(device.spread(metric.key), metric.decimals)
    whole = spread_cell(device.spread(f"whole_{metric.key}"), metric.decimals).value
    scores = f"{score} / {whole}" if f"whole_{metric.key}" in device.rows[0] else str(score)
    ms, speedup = device.mean("predicted_ms"), device.mean("predicted_speedup")
    predicted = f", predicted {_milliseconds(ms)} ms, {speedup:.2f}x" if ms else ""
    return Cell(scores, f"{cost}{predicted}" + f" ({budget})" * bool(budget))


def _range(entry: Entry, figure: str, form: Callable[[float], str]) -> Cell | None:
    """From the cheapest device to the dearest, each as its mean over the seeds. None if they are alike."""
    costs = [cost for device in entry.devices.values() if (cost := device.mean(figure)) is not None]
    if not costs or max(costs) <= _ALIKE * min(costs):
        return None
    return Cell(f"{form(min(costs))}-{form(max(costs))}", f"(mean {form(sum(costs) / len(costs))})")


def _latency(entry: Entry, speedup: float | None) -> Cell:
    """Timings of networks that cost alike differ mostly by noise, so those get no range."""
    if _range(entry, "macs", short) and (cell := _range(entry, "latency_ms", _milliseconds)):
        return cell
    latency = entry.deployed_mean("latency_ms")
    return Cell("-" if latency is None else _milliseconds(latency), f"({speedup:.2f}x)" if speedup else "")


def _predicted(entry: Entry) -> Cell:
    """From the least speed-up to the greatest, of the devices that have a table."""
    gains = [gain for device in entry.devices.values() if (gain := device.mean("predicted_speedup"))]
    return Cell("-".join(dict.fromkeys(f"{end(gains):.2f}" for end in (min, max))) + "x" if gains else "-")


def _milliseconds(time: float) -> str:
    return f"{time:.{table.milliseconds(time)}f}"


def _bytes(count: float | None) -> str:
    if count is None:
        return "-"
    for unit, size in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} B"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 1000:
        return f"{seconds / 3600:.2f} h"
    return f"{seconds:.{2 if seconds < 10 else 1 if seconds < 100 else 0}f} s"

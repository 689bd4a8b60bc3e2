"""The table of results: its cells, and their layout for a terminal."""

import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hyperprune.config.budget import amount, short
from hyperprune.plan.jobs import BEST
from hyperprune.report.choice import Choice
from hyperprune.report.metric import capital
from hyperprune.report.remarks import remarks
from hyperprune.report.results import Entry, Results, Spread

WIDTH = 120
_LABEL = 24  # columns for a variant's label, to which the cost shares give way
_COSTS = {"macs": "MACs", "params": "Params", "latency_ms": "Latency ms"}


@dataclass(frozen=True)
class Cell:
    value: str
    aside: str = ""  # the spread, or the share of the whole cost

    def __str__(self) -> str:
        return f"{self.value} {self.aside}".strip()


def headings(results: Results) -> tuple[str, ...]:
    return ("Variant", *_figures(results).values())


def body(results: Results) -> list[list[Cell]]:
    """Each entry's figures, under the headings after the first."""
    figures = _figures(results)
    return [[_cell(results, entry, figure) for figure in figures] for entry in results.entries]


def _figures(results: Results) -> dict[str, str]:
    """With their headings. An architecture search has no dense network to be faster than."""
    scores = {each.key: each.heading() for each in (results.metrics[0], *results.beside)}
    scores[f"val_{results.metric.key}"] = results.metric.heading("val")
    speedup = {} if results.space else {"speedup": "Speed-up"}
    return scores | _COSTS | speedup | ({"size_bytes": "File"} if results.has_levers else {})


def _cell(results: Results, entry: Entry, figure: str) -> Cell:
    if figure == "speedup":
        return Cell(f"{speedup:.2f}x" if (speedup := results.speedup(entry)) else "-")
    if figure == "size_bytes":
        precisions = "/".join(sorted({row["precision"] for row in entry.rows}))
        return Cell(amount(size, "size"), precisions) if (size := entry.mean(figure)) else Cell("-")
    if figure in ("macs", "params"):
        return cost_cell(entry, results.dense_of(entry) or entry.costliest or results.costliest, figure)
    if figure == "latency_ms":
        return spread_cell(entry.spread(figure), milliseconds)
    return spread_cell(entry.spread(figure), results.metric.decimals)


def spread_cell(spread: Spread | None, decimals: Callable[[float], int]) -> Cell:
    if spread is None:
        return Cell("-")
    places = decimals(spread.mean)
    aside = "" if spread.deviation is None else f"± {spread.deviation:.{places}f}"
    return Cell(f"{spread.mean:.{places}f}", aside)


def caption(results: Results) -> str:
    """What the figures are."""
    against = " Speed-up is against dense, timed alongside." if len(results.entries) > 1 else ""
    if sum(entry.is_dense for entry in results.entries) > 1:
        against = " Cost shares and speed-up are against each row's own dense network, timed alongside."
    if len({entry.costliest.mean("macs") for entry in results.entries if entry.costliest}) > 1:
        against = " Cost shares are of the costliest network in each row's own space."
    elif results.costliest:
        macs, params = (share_cell(results.costliest.mean(figure), None) for figure in ("macs", "params"))
        against = (
            f" Cost shares are of the {results.space} space's costliest network ({macs} MACs, {params} "
            "parameters). There is no dense network, so no speed-up."
        )
    label, examples = capital(results.metrics[0].label), results.rows[0][1]["examples"]
    return f"{label} on {examples:,} test {results.metric.examples}; {over_seeds(results)}.{against}"


def over_seeds(results: Results) -> str:
    seeds = len({row["seed"] for _, row in results.rows})
    return f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"


def as_text(results: Results, choice: Choice | None) -> str:
    figures = [headings(results)[1:], *([str(cell) for cell in line] for line in body(results))]
    bare = [figures[0], *([_unshared(cell) for cell in line] for line in body(results))]
    swept = max((_columns(entry.label) for entry in results.entries if entry.aside), default=0)
    room, most = (WIDTH - sum(size + 2 for size in column_sizes(each)) for each in (figures, bare))
    if (results.has_levers and room < _LABEL) or (swept and room < swept + 2 <= most):
        figures = bare
    lines = [*lay_out(results, choice, figures, WIDTH), *notes(caption(results), results, choice, WIDTH)]
    return "\n".join(lines) + "\n"


def _unshared(cell: Cell) -> str:
    return cell.value if cell.aside.endswith("%)") else str(cell)


def column_sizes(figures: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*figures, strict=True)]


def lay_out(
    results: Results, choice: Choice | None, figures: Sequence[Sequence[str]], width: int
) -> list[str]:
    """`figures` has the headings, then a row for each entry. Each gets its label in front."""
    chosen = choice.entry if choice else None
    sizes = column_sizes(figures)
    room = max(width - sum(sizes) - 2 * len(sizes) - 2, 20)
    below = any(e.aside and _columns(e.label) > room for e in results.entries)  # swept values are never cut
    names = [(e.name if below else e.label, " *" * (e is chosen)) for e in results.entries]
    labels = ["Variant", *(_fit(name, room) + mark for name, mark in names)]
    widest = max(map(_columns, labels))
    lines = [
        "  ".join([label + " " * (widest - _columns(label)), *map(str.rjust, row, sizes)])
        for label, row in zip(labels, figures, strict=True)
    ]
    for place, entry in enumerate(results.entries if below else (), 1):
        wrapped = textwrap.wrap(printable(entry.aside), width - 2, break_on_hyphens=False)
        lines[place] = "\n  ".join([lines[place], *wrapped])
    lines.insert(1, "-" * len(lines[0]))
    return lines


def notes(about: str, results: Results, choice: Choice | None, width: int) -> list[str]:
    """The lines under the table."""
    texts = [about, *remarks(results), *([f"* Copied to {BEST}/."] if choice else [])]
    return ["", *(textwrap.fill(printable(text), width) for text in texts)]


def shorten(text: str, most: int) -> str:
    """Drop the middle, as a label ends with its budget and a layer's path with its name."""
    text = printable(text)
    if len(text) <= most:
        return text
    head = (most - 3) * 2 // 5
    return f"{text[:head]}...{text[head + 3 - most :]}"


def _fit(text: str, room: int) -> str:
    return next(fit for most in range(room, 3, -1) if _columns(fit := shorten(text, most)) <= room)


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def cost_cell(entry: Entry, dense: Entry | None, figure: str) -> Cell:
    cost, whole = entry.deployed_mean(figure), dense.mean(figure) if dense else None
    return share_cell(cost, whole)


def share_cell(cost: float | None, whole: float | None) -> Cell:
    if cost is None:
        return Cell("-")
    if not whole:
        return Cell(short(cost))
    share = 100 * cost / whole
    return Cell(short(cost), f"({share:.0f}%)" if share >= 9.95 else f"({share:.1f}%)")


def milliseconds(mean: float) -> int:
    """Enough decimals to work the speed-up out again."""
    return 5 if mean < 0.01 else 4 if mean < 0.1 else 3 if mean < 1 else 2 if mean < 100 else 1

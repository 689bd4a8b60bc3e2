"""What the terminal and the top of the report say of the recommended network."""

import json
import shlex
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from hyperprune.config.budget import amount, short
from hyperprune.config.levers import INT8
from hyperprune.config.paths import split_function
from hyperprune.files import read_json, write_json
from hyperprune.plan.jobs import BEST, HUGGINGFACE, REPORT
from hyperprune.report.choice import Choice
from hyperprune.report.class_scores import changes
from hyperprune.report.metric import Metric, capital
from hyperprune.report.results import Entry, Results, Row, Spread
from hyperprune.report.table import WIDTH, printable

_NAME, _FORMAT = "recommendation.json", 1
# By task: what the sample code calls the result, and how it has that from ONNX Runtime and from PyTorch.
_RESULTS = {"segmentation": ("masks", "[0].argmax(1)"), "detection": ("boxes, scores, labels", "")}
_DECODED = {"segmentation": ".argmax(1)", "detection": ".detections()"}


@dataclass(frozen=True)
class Recommendation:
    name: str  # of the file to ship, in best/
    qualifies: bool
    reason: str
    facts: dict[str, str]
    levers: dict[str, str]  # what each did
    input_shape: list[int]
    takes: str  # "pictures", "videos" or "arrays"
    own_code: bool  # whether the user's function builds the network
    task: str = ""
    run: str = ""  # the run folder, where paths are not relative to it

    @property
    def folder(self) -> Path:
        return Path(self.file).parent

    @property
    def file(self) -> str:
        return str(Path(self.run, BEST, self.name))

    @property
    def command(self) -> str:
        return shlex.join(["hyperprune", "predict", str(self.folder), f"YOUR_{self.takes.upper()}"])

    @property
    def python(self) -> str:
        scale = "in the training data's own units" if self.takes == "arrays" else "from 0 to 1"
        shape, about = (1, *self.input_shape), f"# {self.takes}, {scale}"
        result, taken = _RESULTS.get(self.task, ("outputs", "[0]"))
        if not self.name.endswith(".onnx"):
            build = ", build=your_function" * self.own_code
            model = f"model = hyperprune.load({_literal(str(self.folder))}{build})"
            call = f"model(torch.zeros{shape}){_DECODED.get(self.task, '')}"
            return f"import hyperprune, torch\n{model}\n{result} = {call}  {about}"
        return (
            'import os; os.environ["ORT_DISABLE_TELEMETRY"] = "1"\n'
            "import numpy as np, onnxruntime\n"
            f"session = onnxruntime.InferenceSession({_literal(self.file)})\n"
            f"inputs = np.zeros({shape}, np.float32)  {about}\n"
            f'{result} = session.run(None, {{"input": inputs}}){taken}'
        )

    def as_text(self) -> str:
        lines = [textwrap.fill(printable(self.reason), WIDTH), ""]
        lines += [f"{'Ship' if self.qualifies else 'Check it before you ship'} {self.file}"]
        told = self.facts | {
            capital(lever.replace(INT8, "INT8")): text for lever, text in self.levers.items()
        }
        lines += [f"  {name:{max(map(len, told))}}  {printable(text)}" for name, text in told.items()]
        return "\n".join([*lines, "", "Run it from a shell, or in Python:", self.command, "", self.python])

    def save(self, folder: Path) -> None:
        """`folder` becomes the result of the report."""
        write_json(folder / _NAME, vars(self), _FORMAT)

    @classmethod
    def of_run(cls, run: Path) -> "Recommendation | None":
        if not (path := run / REPORT / _NAME).exists():
            return None
        content = {name: value for name, value in read_json(path, _FORMAT).items() if name != "format"}
        return replace(cls(**content), run=str(run))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def recommend(results: Results, choice: Choice) -> Recommendation:
    entry, seed = choice.entry, choice.entry.rows.index(choice.row)
    card = json.loads((results.folder / choice.row["model"] / "model.json").read_bytes())
    row, name = _deployed(entry, seed), Path(choice.row["onnx"] or "model.safetensors").name
    dense = _deployed(own, seed) if (own := results.dense_of(entry)) else {}
    chosen_by = "best on validation" if row["val_score"] is not None else "first"
    seeds = f", seed {row['seed']} (the {chosen_by} of {len(entry.rows)})" * (len(entry.rows) > 1)
    facts = {"Network": entry.label + seeds}
    if devices := [*entry.devices]:
        facts["Devices"] = (
            f"each has its own, in {BEST}/{devices[0]}/ to {devices[-1]}/; these figures are over all"
        )
    facts |= _figures(results.metric, row, dense, entry.misses_goal(row))
    facts |= _hardest_hit(results, entry, row["seed"])
    if gains := [g for each in entry.devices.values() if (g := each.rows[seed].get("predicted_speedup"))]:
        facts["Predicted"] = (
            f"{min(gains):.2f}x to {max(gains):.2f}x by the devices' own tables; the above is measured here"
        )
    if (whole := choice.row.get(f"mean_whole_{results.metrics[0].key}")) is not None:
        shown = results.metrics[0].shown(whole)
        facts["Whole split"] = (
            f"a device's mean {results.metrics[0].label} on all clients' examples is {shown}"
        )
    if devices:
        facts["Shared"] = (
            f"{BEST}/{name}, from which they are cut, scores {results.metric.shown(choice.row['score'])}"
        )
    if "hf" in card.get("options", ()):
        facts["Transformers"] = _handed_back(results.folder / choice.row["model"], Path(*devices[:1]))
    return Recommendation(
        str(Path(*devices[:1], name)),
        choice.qualifies,
        choice.reason,
        facts,
        _levers(results, entry, seed, row | {"speedup": _speedup(row, dense)}, card["input_shape"]),
        card["input_shape"],
        _takes(card),
        bool(split_function(card.get("name", ""))),
        results.metric.task,
    )


def _hardest_hit(results: Results, entry: Entry, seed: int) -> dict[str, str]:
    """The classes that have halved, or else the one that loses most."""
    found, metric = changes(results, entry, "val", seed), results.metric
    worst = [each for each in found if each.halved] or [each for each in found[:1] if each.loss >= 0.1]
    named = [f"{each.name}, from {each.figures} ({each.count:,} {metric.counted})" for each in worst[:3]]
    more = f"; and {len(worst) - 3} more" * (len(worst) > 3)
    return {"Hardest hit": f"validation {metric.of_class} of {'; '.join(named)}{more}"} if worst else {}


def _takes(card: Row) -> str:
    if "values" in card.get("preprocess", ()):
        return "arrays"
    return "videos" if "video" in card.get("options", ()) else "pictures"


def _handed_back(folder: Path, member: Path) -> str:
    if (folder / member / HUGGINGFACE).is_dir():
        return f"from_pretrained opens {Path(BEST, member, HUGGINGFACE).as_posix()}/, which is float32"
    fix = "hyperprune.load opens it" if member.name else "search.fit_config=true keeps to those that one does"
    return f"no config describes this cut for from_pretrained; {fix}"


def _deployed(entry: Entry, seed: int) -> Row:
    """The row of the network that is put to use, or one that stands for all the devices' networks."""
    row, devices = entry.rows[seed], [device.rows[seed] for device in entry.devices.values()]
    if not devices:
        return row
    costs = {
        name: Spread.of(each[name] for each in devices) for name in ("latency_ms", "size_bytes", "params")
    }
    scores = {name: row.get(f"pooled_{name}") for name in ("score", "score_low", "score_high")}
    levers = sorted({lever for each in devices for lever in each["levers"]})
    return row | scores | {name: cost and cost.mean for name, cost in costs.items()} | {"levers": levers}


def _speedup(row: Row, dense: Row) -> float | None:
    return dense["latency_ms"] / row["latency_ms"] if dense.get("latency_ms") and row["latency_ms"] else None


def _figures(metric: Metric, row: Row, dense: Row, missed: bool) -> dict[str, str]:
    facts = {}
    if row["score"] is not None:
        text = f"{metric.shown(row['score'])} on {row['examples']:,} test {metric.examples}"
        if row.get("score_low") is not None:
            low, high = (metric.shown(row[end]) for end in ("score_low", "score_high"))
            text += f" (95% confidence interval {low} to {high})"
        facts[capital(metric.label)] = text + (f"; dense has {metric.shown(dense['score'])}" if dense else "")
    if speedup := _speedup(row, dense):
        own, whole = (amount(each["latency_ms"], "latency") for each in (row, dense))
        facts["Speed-up"] = (
            f"{speedup:.2f}x{', which is short of its goal' * missed}: {own}; dense takes {whole}"
        )
    elif row["latency_ms"]:
        facts["Latency"] = amount(row["latency_ms"], "latency")
    if row["size_bytes"]:
        whole = f"; dense has {amount(dense['size_bytes'], 'size')}" if dense.get("size_bytes") else ""
        facts["Size"] = f"{amount(row['size_bytes'], 'size')}{whole}"
    else:
        facts["Size"] = f"{short(row['params'])} parameters"
    return facts


def _levers(results: Results, entry: Entry, seed: int, row: Row, shape: list[int]) -> dict[str, str]:
    networks = [*entry.devices.values()] or [entry]
    kept = [(name, each[seed]) for network in networks for name, each in network.kept.items() if each[seed]]
    whole = sum((entry.widths or results.widths).get(name, count) for name, count in kept) // len(networks)
    did = {
        "depth": f"keeps {row['blocks_kept']} of {row['blocks']} residual blocks",
        "width": f"keeps {sum(count for _, count in kept) // len(networks):,} of {whole:,} channels",
        "resolution": f"shrinks inputs of {_size(shape[-2:])} to {_size(row['input_size'] or [])}, inside",
        INT8: "computes with 8-bit integers",
    }
    gains = row.get("lever_speedups", {}) if row["levers"][1:] else dict.fromkeys(did, row["speedup"])
    return {
        lever: text + (f", for {gains[lever]:.2f}x" if gains.get(lever) else "")
        for lever, text in did.items()
        if lever in row["levers"]
    }


def _size(sides: list[int]) -> str:
    return "×".join(map(str, sides))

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
from hyperprune.plan.jobs import BEST, REPORT
from hyperprune.report.choice import Choice
from hyperprune.report.metric import capital
from hyperprune.report.results import Results, Row
from hyperprune.report.table import WIDTH, printable

_NAME, _FORMAT = "recommendation.json", 1


@dataclass(frozen=True)
class Recommendation:
    name: str  # of the file to ship
    qualifies: bool
    reason: str
    facts: dict[str, str]
    levers: dict[str, str]  # what each did
    input_shape: list[int]
    takes: str  # "pictures" or "videos"
    own_code: bool  # whether the user's function builds the network
    run: str = ""  # the run folder, where paths are not relative to it

    @property
    def folder(self) -> Path:
        return Path(self.run, BEST)

    @property
    def file(self) -> str:
        return str(self.folder / self.name)

    @property
    def command(self) -> str:
        return shlex.join(["hyperprune", "predict", str(self.folder), f"YOUR_{self.takes.upper()}"])

    @property
    def python(self) -> str:
        shape, about = (1, *self.input_shape), f"# {self.takes}, from 0 to 1"
        if not self.name.endswith(".onnx"):
            build = ", build=your_function" * self.own_code
            model = f"model = hyperprune.load({_literal(str(self.folder))}{build})"
            return f"import hyperprune, torch\n{model}\noutputs = model(torch.zeros{shape})  {about}"
        return (
            'import os; os.environ["ORT_DISABLE_TELEMETRY"] = "1"\n'
            "import numpy as np, onnxruntime\n"
            f"session = onnxruntime.InferenceSession({_literal(self.file)})\n"
            f"inputs = np.zeros({shape}, np.float32)  {about}\n"
            'outputs = session.run(None, {"input": inputs})[0]'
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
    row = choice.row
    card = json.loads((results.folder / row["model"] / "model.json").read_bytes())
    dense = next((r for r in results.dense.rows if r["seed"] == row["seed"]), {}) if results.dense else {}
    return Recommendation(
        Path(row["onnx"] or "model.safetensors").name,
        choice.qualifies,
        choice.reason,
        _facts(results, choice, dense),
        _levers(results, choice, card["input_shape"]),
        card["input_shape"],
        "videos" if "video" in card.get("options", ()) else "pictures",
        bool(split_function(card.get("name", ""))),
    )


def _facts(results: Results, choice: Choice, dense: Row) -> dict[str, str]:
    row, entry, metric = choice.row, choice.entry, results.metric
    seeds = f", seed {row['seed']} (the best of {len(entry.rows)})" * (len(entry.rows) > 1)
    facts = {"Network": entry.label + seeds}
    if row["score"] is not None:
        text = f"{metric.shown(row['score'])} on {row['examples']:,} test examples"
        if row.get("score_low") is not None:
            low, high = (metric.shown(row[end]) for end in ("score_low", "score_high"))
            text += f" (95% confidence interval {low} to {high})"
        facts[capital(metric.label)] = text + (f"; dense has {metric.shown(dense['score'])}" if dense else "")
    if row["speedup"]:
        own, whole = (amount(each["latency_ms"], "latency") for each in (row, dense))
        short_of = ", which is short of its goal" * entry.misses_goal(row)
        facts["Speed-up"] = f"{row['speedup']:.2f}x{short_of}: {own}; dense takes {whole}"
    elif row["latency_ms"]:
        facts["Latency"] = amount(row["latency_ms"], "latency")
    if row["size_bytes"]:
        whole = f"; dense has {amount(dense['size_bytes'], 'size')}" if dense.get("size_bytes") else ""
        facts["Size"] = f"{amount(row['size_bytes'], 'size')}{whole}"
    else:
        facts["Size"] = f"{short(row['params'])} parameters"
    if entry.devices:
        first, score = next(iter(entry.devices)), row.get(entry.deployed_name(metric.key))
        facts["Devices"] = (
            f"that is the shared network. Each device has its own, as in {BEST}/{first}/, "
            f"and they score {metric.shown(score)}"
        )
    return facts


def _levers(results: Results, choice: Choice, shape: list[int]) -> dict[str, str]:
    row, seed = choice.row, choice.entry.rows.index(choice.row)
    kept = {name: counts[seed] for name, counts in choice.entry.kept.items() if counts[seed]}
    whole = sum(results.widths.get(name, count) for name, count in kept.items())
    did = {
        "depth": f"keeps {row['blocks_kept']} of {row['blocks']} residual blocks",
        "width": f"keeps {sum(kept.values()):,} of {whole:,} channels",
        "resolution": f"shrinks inputs of {_size(shape[-2:])} to {_size(row['input_size'] or [])}, inside",
        INT8: "computes with 8-bit integers",
    }
    gains = row.get("lever_speedups") or (
        dict.fromkeys(row["levers"], row["speedup"]) if not row["levers"][1:] else {}
    )
    return {
        lever: text + (f", for {gains[lever]:.2f}x" if gains.get(lever) else "")
        for lever, text in did.items()
        if lever in row["levers"]
    }


def _size(sides: list[int]) -> str:
    return "×".join(map(str, sides))

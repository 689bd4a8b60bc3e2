"""Watching the user's parts. Each has a token of its own, which is in the keys of just the jobs that call it.

As for the model's function, a token stands for as long as the files agree with what `prepare` recorded.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hyperprune.config.paths import label_of
from hyperprune.errors import InputError
from hyperprune.files import digest, read_json, write_json
from hyperprune.plan.dependencies import Dependencies, Uses, folder_of, text_of
from hyperprune.plan.jobs import FORMAT, PREPARE, RECORD, Job

FILE = "parts.json"
_LOOKS_UP = re.compile(r"\b(globals|locals|vars|__import__)\(|(?<!\.)\b(eval|exec)\(|sys\.modules")
_PLAIN_BASE = re.compile(r"(torch\.|nn\.|optim\.).*|Module|Optimizer")


def records_in(prepared: Path) -> dict[str, Dependencies]:
    """By each part's label."""
    try:
        return {
            label: Dependencies(each["token"], {label: Uses(**each["uses"][label])})
            for label, each in read_json(prepared / FILE, FORMAT)["parts"].items()
        }
    except (InputError, KeyError, TypeError):
        return {}


def record(tokens: Mapping[str, str], earlier: Path, folder: Path, run: Path) -> None:
    """Write what this process has seen each part use. The `earlier` result's other parts may come back."""
    records = records_in(earlier)
    for name, token in tokens.items():
        records[label_of(name)] = own = Dependencies(token)
        own.add_activity({label_of(name): name}, run)
    if records:
        write_json(folder / FILE, {"parts": {label: asdict(each) for label, each in records.items()}}, FORMAT)


def freeze(names: Iterable[str], prepared: Path) -> None:
    """Have this process import the recorded text."""
    for name, own in _recorded(names, prepared):
        own.freeze({label_of(name): name})


def changed_files(names: Iterable[str], prepared: Path) -> Iterator[Path]:
    """Of those that are no code, which each job reads anew."""
    for name, own in _recorded(names, prepared):
        yield from own.uses[label_of(name)].changed_files(folder_of(name))


def _recorded(names: Iterable[str], prepared: Path) -> list[tuple[str, Dependencies]]:
    records = records_in(prepared)
    return [(name, records[label_of(name)]) for name in names if label_of(name) in records]


def token_of(name: str, run: Path) -> str:
    """That of a record which still holds, and else one that no result in the run folder was made under."""
    label, (file, _, function) = label_of(name), name.rpartition(":")
    records = [own for each in sorted(run.glob(f"{PREPARE}*/")) for _, own in _recorded([name], each)]
    text = used_text(text_of(Path(file)) or "", function)
    for own in records:
        sources = dict(own.uses[label].sources)
        before = used_text(sources.pop(Path(file).name, ""), function)
        imported = any(
            re.search(rf"(import|from) {re.escape(Path(file).stem)}\b", each) for each in sources.values()
        )
        excused = {Path(file)} if before == text and not imported else set()
        if set(own.changed({label: name})) <= excused:
            return own.token
    taken = {own.token for own in records}
    for path in run.glob(f"seed*/*/*/{RECORD}"):
        with suppress(InputError):
            taken.add(read_json(path, FORMAT).get("parts", {}).get(label, ""))
    # In a sweep, two folders may have the same file, which imports other neighbours in each.
    return digest([os.path.relpath(name, run), text, sorted(taken - {""})])


def keyed(value: Any, tokens: Mapping[str, str], found: dict[str, str]) -> Any:
    """Settings with each part's token in place of its name. `found` gains those that occur."""
    if isinstance(value, dict):
        return {name: keyed(each, tokens, found) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [keyed(each, tokens, found) for each in value]
    return found.setdefault(value, tokens[value]) if isinstance(value, str) and value in tokens else value


def used_text(text: str, function: str) -> str:
    """A file's text, less the definitions that `function` cannot reach, so that parts can share a file."""
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError):
        return text
    if _LOOKS_UP.search(text):
        return text
    idle = [node for node in body if _only_defines(node)]
    reached, names = [node for node in body if node not in idle], {function}
    while True:
        names |= {each.id for node in reached for each in ast.walk(node) if isinstance(each, ast.Name)}
        if not (more := [node for node in idle if getattr(node, "name", None) in names]):
            break
        reached, idle = reached + more, [node for node in idle if node not in more]
    kept, left = _lines_of(reached), _lines_of(idle)
    lines = enumerate(text.split("\n"), 1)
    return "\n".join(line for n, line in lines if n in kept or (line.strip() and n not in left))


def _only_defines(node: ast.stmt) -> bool:
    """A decorator, or a base of the user's own, may register what it is given."""
    if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.decorator_list:
        return False
    return all(_PLAIN_BASE.fullmatch(ast.unparse(base)) for base in getattr(node, "bases", ()))


def _lines_of(nodes: Iterable[ast.stmt]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}


def recorded(job: Job) -> dict[str, Any]:
    """What a result keeps of its job. It may be shared, so the user's files and folders are left out."""
    labels = {name: label_of(name) for name in job.parts}
    made = {name: value for name, value in job.to_json().items() if name not in ("files", "combination")}
    parts = {labels[name]: token for name, token in job.parts.items()}
    return made | {"settings": keyed(job.values, labels, {}), "parts": parts}

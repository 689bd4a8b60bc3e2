"""What the user's model and data functions imported and read, as `prepare` saw it.

That is known only after they have run, and keys are needed before. So keys hold a token, which stands for the
record in `prepare/` for as long as the files agree with that record. Jobs import the record's text.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Self

from hyperprune.config.paths import STATE
from hyperprune.errors import InputError
from hyperprune.files import digest, read_json, write_json
from hyperprune.plan import usercode
from hyperprune.plan.contents import of_files
from hyperprune.plan.jobs import FORMAT

FILE = "code.json"
_ALL, _TREE = "*", "**/*"


@dataclass
class Uses:
    """Of one setting's function. A path is absolute, or relative to the function's folder."""

    folder: str  # where that was
    function: str
    sources: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # each with its digest
    folders: dict[str, dict[str, str]] = field(default_factory=dict)  # each with a digest for each pattern

    def places(self, path: str, folder: Path) -> list[Path]:
        """After a move, an absolute path may have moved along or stayed, and the record cannot tell."""
        moved = os.path.relpath(Path(self.folder, path), self.folder)
        both = {Path(os.path.normpath(folder / each)) for each in (path, moved)}
        return [place for place in both if os.path.lexists(place)] or [folder / path]

    def changed_sources(self, folder: Path) -> Iterator[Path]:
        for path, text in self.sources.items():
            yield from (place for place in self.places(path, folder) if text_of(place) != text)

    def changed_files(self, folder: Path) -> Iterator[Path]:
        for path, found in self.files.items():
            yield from (place for place in self.places(path, folder) if of_files([place]) != found)

    def changed_folders(self, folder: Path) -> Iterator[Path]:
        for path, patterns in self.folders.items():
            for place in self.places(path, folder):
                if any(_of_folder(place, pattern) != found for pattern, found in patterns.items()):
                    yield place


@dataclass
class Dependencies:
    """`functions`, in each method, maps a setting to its `FILE.py:function`."""

    token: str
    uses: dict[str, Uses] = field(default_factory=dict)  # by setting

    @classmethod
    def load(cls, prepared: Path) -> Self:
        try:
            content = read_json(prepared / FILE, FORMAT)
            return cls(content["token"], {key: Uses(**each) for key, each in content["uses"].items()})
        except (InputError, KeyError, TypeError):
            return cls("")

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, asdict(self), FORMAT)

    def covers(self, functions: Mapping[str, str]) -> bool:
        return {key: name.rpartition(":")[2] for key, name in functions.items()} == {
            key: uses.function for key, uses in self.uses.items()
        }

    def changed(self, functions: Mapping[str, str]) -> Iterator[Path]:
        for key in sorted(self.uses.keys() & functions.keys()):
            uses, folder = self.uses[key], folder_of(functions[key])
            yield from uses.changed_sources(folder)
            yield from uses.changed_files(folder)
            yield from uses.changed_folders(folder)

    def changed_for_model(self, functions: Mapping[str, str]) -> Iterator[Path]:
        """The files that each job's call of the model's function would read anew."""
        if uses := self.uses.get("model.name"):
            yield from uses.changed_files(folder_of(functions["model.name"]))

    def freeze(self, functions: Mapping[str, str]) -> None:
        """Have this process import the recorded text."""
        for key, uses in self.uses.items():
            for path, text in uses.sources.items():
                usercode.frozen |= {str(each): text for each in uses.places(path, folder_of(functions[key]))}

    def add_activity(self, functions: Mapping[str, str], run: Path) -> None:
        """Add what this process has seen the functions use. What is recorded already stays as it is."""
        for key, name in functions.items():
            folder, seen = folder_of(name), usercode.activity[key]
            uses = self.uses.setdefault(key, Uses(str(folder), name.rpartition(":")[2]))
            for path, text in seen.sources.items():
                inside = Path(path).is_relative_to(folder)
                uses.sources.setdefault(os.path.relpath(path, folder) if inside else path, text)
            files, folders = _worth_watching(seen, folder, run)
            uses.files = {path: of_files([folder / path]) for path in sorted(files)} | uses.files
            for path, patterns in folders.items():
                uses.folders.setdefault(path, {each: _of_folder(folder / path, each) for each in patterns})


def token_for(functions: Mapping[str, str], run: Path, prepared: Iterable[Path]) -> str:
    """The token of a record that still holds, and else one that nothing in the run folder was made under."""
    if not functions:
        return ""
    record = Dependencies("")
    for record in map(Dependencies.load, prepared):
        if record.covers(functions) and not any(record.changed(functions)):
            return record.token
    made = [*run.glob("seed*/*/*/.done-*"), *run.glob(f"{STATE}/work/seed*/*/*/*")]
    return digest([record.token, sorted(path.name for path in made)])


def folder_of(function: str) -> Path:
    return Path(function.rpartition(":")[0]).parent


def text_of(path: Path) -> str | None:
    try:
        return decode_source(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def _of_folder(folder: Path, pattern: str) -> str:
    """The files that match, and the names of the folders beside them."""
    paths = {*folder.glob(pattern), *folder.glob("*/")}
    names = sorted(os.path.relpath(path, folder) for path in paths)
    names = [name for name in names if not any(p.startswith((".", "__pycache__")) for p in Path(name).parts)]
    return digest([names, of_files([folder / name for name in names if (folder / name).is_file()])])


def _worth_watching(seen: usercode.Activity, folder: Path, run: Path) -> tuple[set[str], dict[str, set[str]]]:
    """Files, and folders with their patterns."""

    def place(path: str) -> Path:
        return Path(os.path.normpath(folder / path))

    untouched = {
        path for path, time in seen.named.items() if usercode.time_of(place(path)) == time
    }  # not written
    files = {path for path in seen.opened | untouched if not place(path).is_dir()}
    kinds = defaultdict(set)  # of the files that were opened in each folder
    for path in files:
        kinds[place(path).parent].add(f"*{Path(path).suffix}")
    folders = {}
    for path in seen.listed:
        if place(path) in (folder, *folder.parents, *run.parents):  # configs and notes lie here too
            folders[path] = kinds.get(place(path), {"*/"})
        elif folder.is_relative_to(run.parent) or not place(path).is_relative_to(run.parent):
            folders[path] = {_ALL}

    # A library that is given a folder may read in it unheard, as one for LMDB or Parquet does.
    passed_through = {parent for each in kinds for parent in each.parents} - kinds.keys() | {*run.parents}
    for path in untouched - files:
        if folder in place(path).parents and place(path) not in passed_through:
            folders[path] = {_TREE}

    folders = {path: patterns for path, patterns in folders.items() if not place(path).is_relative_to(run)}
    whole = {place(path) for path, patterns in folders.items() if patterns == {_ALL}}
    files = {
        path for path in files if place(path).parent not in whole and not place(path).is_relative_to(run)
    }
    return {path for path in files if str(place(path)) not in seen.sources}, folders

"""A job's events: one JSON object a line, appended as they happen. Imports no MLflow.

    {"event": "start", "format": 1, "id": ..., "time": ms}      first line; `id` is unique to this result
    {"event": "params", "values": {name: JSON value}}
    {"event": "tags", "values": {name: text}}
    {"event": "metrics", "step": n, "time": ms, "values": {name: number}}
    {"event": "end", "status": "FINISHED" | "FAILED" | "KILLED", "time": ms}

A job that is resumed appends to the same file, so more may follow an `end` that is not FINISHED.
"""

import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT = 1
Event = dict[str, Any]


def read_events(path: Path) -> list[Event]:
    """The whole lines of the file, up to the first that a crash or a writer left unfinished."""
    events = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        try:
            events.append(json.loads(line))
        except ValueError:
            break
    return events


class EventLog:
    """Writes events. A point that an earlier attempt logged is not logged again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        earlier = read_events(path) if path.exists() else []
        if path.exists():
            whole = path.read_bytes().split(b"\n")[: len(earlier)]
            with path.open("r+b") as file:
                file.truncate(sum(len(line) + 1 for line in whole))
        self._points = {(name, e["step"]) for e in earlier if e["event"] == "metrics" for name in e["values"]}
        self._params = {name for e in earlier if e["event"] == "params" for name in e["values"]}
        if not earlier:
            self._append("start", format=FORMAT, id=uuid.uuid4().hex)

    def params(self, values: Mapping[str, Any]) -> None:
        """MLflow's parameters cannot change, so the first value of each stands."""
        if new := {name: value for name, value in values.items() if name not in self._params}:
            self._params |= new.keys()
            self._append("params", values=new)

    def tags(self, values: Mapping[str, str]) -> None:
        self._append("tags", values=dict(values))

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        if new := {name: value for name, value in values.items() if (name, step) not in self._points}:
            self._points |= {(name, step) for name in new}
            self._append("metrics", step=step, values=new)

    def end(self, status: str) -> None:
        self._append("end", status=status)

    def _append(self, event: str, **content: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, "time": time.time_ns() // 10**6, **content}) + "\n")

"""The table of all settings, for docs/config.md. `make docs` rewrites it there."""

import json
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hyperprune.config.federated import FederatedConfig
from hyperprune.config.schema import Config
from hyperprune.config.slimmable import SlimmableConfig
from hyperprune.config.training import TrainConfig
from hyperprune.config.video import VideoConfig

HEADING = "## All settings"
_OPTIONAL = {"federated": FederatedConfig(), "slimmable": SlimmableConfig(), "video": VideoConfig()}
_SHARED = {entry.name for entry in fields(TrainConfig)}


def _rows(section: Any, prefix: str = "") -> Iterator[str]:
    for entry in fields(section):
        value = _OPTIONAL.get(prefix + entry.name, getattr(section, entry.name))
        if is_dataclass(value):
            yield from _rows(value, f"{prefix}{entry.name}.")
        elif not (prefix == "retrain." and entry.name in _SHARED):
            default = json.dumps(value).replace('"', "")
            yield f"| `{prefix}{entry.name}` | `{default}` | {entry.metadata['doc']} |"


def reference() -> str:
    head = [HEADING, "", "`retrain` also has every key of `pretrain` but `task`, with the same defaults."]
    head += ["`federated`, `slimmable` and `video` are null until one of their keys is set.", ""]
    return "\n".join([*head, "| Key | Default | Meaning |", "|---|---|---|", *_rows(Config()), ""])


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text(encoding="utf-8").partition(HEADING)[0] + reference(), encoding="utf-8")

"""The tags that runs and models carry, and names and values in the form that MLflow accepts."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Metric

from hyperprune.tracking.sharing import without_paths

KIND = "kind"  # "variant", "variant-member", or the stage's name
SUPERSEDED = "superseded"  # "true" once the run folder holds a newer result in its place, or has dropped it
RECOMMENDED = "recommended"  # "true" on what the report recommends, and absent elsewhere
ID = "hyperprune.id"  # which result this is; a variant's names the plan until it is evaluated
OWNER = "hyperprune.owner"  # which run folder made it
FOLDER = "hyperprune.folder"
FILES = "hyperprune.files"  # the sizes of the artifacts that have arrived, less the plots
SOURCE = {"mlflow.source.name": "hyperprune", "mlflow.source.type": "LOCAL"}


def points(
    values: Mapping[str, float | None], when: int, step: int = 0, model_id: str | None = None
) -> list[Metric]:
    return [
        Metric(_key(name), float(value), when, step, model_id=model_id)
        for name, value in values.items()
        if value is not None
    ]


def texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        _key(name): (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:5000]
        for name, value in without_paths(values).items()
    }


def model_name(run_name: str) -> str:
    """`hypernet macs=12.5% seed0` gives `hypernet macs=12_5pct seed0`."""
    return re.sub(r"""[/:."']""", "_", run_name.replace("%", "pct"))[:250]


def _key(name: str) -> str:
    """One name that MLflow refuses would have it refuse the whole batch."""
    parts = re.sub(r"[^\w.:/ -]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)

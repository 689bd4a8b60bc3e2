"""What MLflow's table of runs shows: its search, order and columns. Imports no MLflow."""

import json
from collections.abc import Collection
from typing import Any

_NAME = "attributes.`Run Name`"
_CURRENT = "tags.superseded = 'false'"
# For each column, the metric to show, then those that stand in for it in a store of an earlier release.
_METRICS = (("score", "top1"), ("speedup",), ("latency_ms",), ("size_mb", "size_bytes"))


def variants_view(held: Collection[str] = ()) -> dict[str, Any]:
    """The current variants, fastest first, as MLflow keeps a view. `held` names their metrics."""
    metrics = [next((name for name in names if name in held), names[0]) for names in _METRICS]
    columns = [f"metrics.`{name}`" for name in metrics]
    columns += ["tags.`recommended`", "tags.`precision`", "attributes.`Models`", "attributes.`Source`"]
    return {
        "searchFilter": f"tags.kind LIKE 'variant%' and {_CURRENT}",
        "orderByKey": "metrics.`speedup`",
        "orderByAsc": False,
        "selectedColumns": columns,
        "columnOrder": [_NAME, *columns],
        "columnWidths": {_NAME: 300, "tags.`recommended`": 135},
    }


def saved_views() -> dict[str, str]:
    """The experiment tags that fill the Views menu, on any server."""
    # MLflow nests stages under their variant only while the runs are in order of time.
    views = {"Variants": variants_view(), "Stages": {"searchFilter": _CURRENT}}
    return {
        f"mlflow.sharedViewState.{name.lower()}": json.dumps(
            {"name": name, "createdAt": 0, "state": json.dumps(view)}
        )
        for name, view in views.items()
    }

"""Prune a network to a speed-up, a file size, or a budget of MACs, parameters or milliseconds.

The names in `__all__` are the public API. Every submodule is internal and may change.
They are imported on first use, so that reading a config does not wait for torch.
"""

import os
from importlib import import_module
from typing import Any

# These libraries report their use to their makers by default, and read the switch as they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Choice": "models.choice",
    "InputError": "errors",
    "apply": "store.folder",
    "load": "store.folder",
    "prune": "pruning.api",
    "register_rule": "structure",
    "trace": "structure",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hyperprune' has no attribute {name!r}")
    return getattr(import_module(f"hyperprune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Keeping the folders of the user's machine out of what people share. Imports no MLflow."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# An absolute path, alone or after a provider such as `hf:`. `https://host` is none.
_ABSOLUTE = re.compile(r"(?P<provider>\w{2,}:(?!//[^/]))?(?P<path>(/|[A-Za-z]:[\\/]).*)", re.DOTALL)


def without_paths(value: Any) -> Any:
    """A copy of a JSON value in which each absolute path is cut to its last name, as in `net.py:build`."""
    if isinstance(value, Mapping):
        return {name: without_paths(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(each) for each in value]
    if not isinstance(value, str) or not (parts := _ABSOLUTE.fullmatch(value)):
        return value
    path = Path(parts["path"])
    name = "~" if str(path) == os.environ.get("HOME") else path.name  # which would name the user
    return (parts["provider"] or "") + name

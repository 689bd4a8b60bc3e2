"""Calling a function that a setting names as `FILE.py:function`."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from hyperprune.errors import HyperpruneError, InputError, gist, suggest
from hyperprune.files import digest


@contextmanager
def blame(key: str, name: str) -> Iterator[None]:
    """Run the user's code in its file's folder, and report an exception in it by file and line."""
    file = name.rpartition(":")[0]
    try:
        with chdir(Path(file).parent):
            yield
    except HyperpruneError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        place = f"{file}, line {lines[-1]}" if lines else name
        raise InputError(
            f"{key}: {place}: {gist(error)}\nCorrect that code. It runs in its own folder."
        ) from error


def load_function(key: str, name: str) -> Callable[..., Any]:
    """Import the file once, as a script would be: it may import its neighbours."""
    file, _, function = name.rpartition(":")
    module_name = f"_hyperprune_user_{digest(file)}"
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, file)
        if not Path(file).is_file() or spec is None or spec.loader is None:
            raise InputError(f"{key}: {file} does not exist. Check the path.")
        sys.path.insert(0, str(Path(file).parent))
        sys.modules[module_name] = module = module_from_spec(spec)
        try:
            with blame(key, name):
                spec.loader.exec_module(module)
        except HyperpruneError:
            del sys.modules[module_name]
            raise
    found = {k: v for k, v in vars(sys.modules[module_name]).items() if callable(v)}
    if function not in found:
        raise InputError(f"{key}: {file} has no function {function!r}. {suggest(function, found)}")
    return found[function]

"""Calling a function that a setting names as `FILE.py:function`, and noting what it imports and reads."""

import ast
import builtins
import os
import site
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

from hyperprune.config.paths import label_of
from hyperprune.errors import HyperpruneError, InputError, gist, suggest
from hyperprune.files import digest

_NOT_THE_USERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *(*site.getsitepackages(), site.getusersitepackages(), Path(__file__).parent.parent),
        *("/proc", "/sys", "/etc"),
    )
)
_LISTINGS, _READS = ("os.listdir", "os.scandir"), ("open", "sqlite3.connect")
_PROBES = ("exists", "lexists", "isfile", "is_file")
_NOTE = "__hyperprune_note__"


@dataclass
class Activity:
    """What one setting's code has used. Paths are absolute, or relative to its file's folder."""

    sources: dict[str, str] = field(default_factory=dict)  # the text of each of the user's own modules
    opened: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    named: dict[str, int | None] = field(default_factory=dict)  # in calls; each with its time, if it existed


frozen: dict[str, str] = {}  # by path: the text to import, whatever the file holds by now
activity: dict[str, Activity] = defaultdict(Activity)  # by setting
_running: list[tuple[str, Path]] = []  # the setting whose code is running, and its folder


class _Loader(SourceFileLoader):
    """Compiles from text every time, so that it leaves no `__pycache__`, and is not misled by one."""

    def get_code(self, fullname: str) -> CodeType:
        path = os.path.normpath(self.path)
        text = frozen[path] if path in frozen else decode_source(self.get_data(path))
        # Outside of the function, it is the model that runs, and may import late.
        activity[_running[-1][0] if _running else "model.name"].sources[path] = text
        tree = ast.parse(text, self.path)
        if hasattr(builtins, _NOTE):
            tree = ast.fix_missing_locations(_Noting().visit(tree))
        return compile(tree, self.path, "exec", dont_inherit=True)


class _Noting(ast.NodeTransformer):
    """Passes each call's arguments through `_note`, as compiled libraries open files unheard."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        probes = getattr(node.func, "attr", getattr(node.func, "id", None)) in _PROBES

        def noted(value: ast.expr) -> ast.expr:
            call = ast.Call(ast.Name(_NOTE, ast.Load()), [value, ast.Constant(probes)], [])
            return value if isinstance(value, ast.Starred) else ast.copy_location(call, value)

        node.args = list(map(noted, node.args))
        for keyword in node.keywords:
            keyword.value = noted(keyword.value)
        if probes and isinstance(node.func, ast.Attribute):
            node.func.value = noted(node.func.value)
        return node


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader and not str(spec.origin).startswith(_NOT_THE_USERS):
            spec.loader = _Loader(name, str(Path(str(spec.origin)).absolute()))
        return spec


def note_reads() -> None:
    """From now on, `activity` also has what the user's code opens, lists and names."""
    setattr(builtins, _NOTE, _note)
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _running or (event not in _READS and event not in _LISTINGS) or isinstance(arguments[0], int):
        return
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC)
    if not writes and "importlib" not in sys._getframe(1).f_code.co_filename:
        seen = activity[_running[-1][0]]
        (seen.listed if event in _LISTINGS else seen.opened).update(_users(arguments[0] or "."))


def _note(value: Any, even_if_absent: bool) -> Any:
    if _running and isinstance(value, str | PurePath) and value:
        with suppress(ValueError):  # text that cannot be a path
            if (time := time_of(value)) is not None or even_if_absent:
                for path in _users(value):
                    activity[_running[-1][0]].named.setdefault(path, time)
    return value


def time_of(path: str | PurePath) -> int | None:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return None


def _users(given: Any) -> list[str]:
    """The path as `Activity` keeps it, unless it is Python's or the system's."""
    name = Path(os.fsdecode(given))
    if f"{(path := os.path.normpath(name.absolute()))}/".startswith(_NOT_THE_USERS):
        return []
    return [path if name.is_absolute() else os.path.relpath(path, _running[-1][1])]


def _account(key: str, name: str) -> str:
    """Under which `activity` has it. A part is watched by itself, whichever settings name it."""
    return key if key in ("model.name", "data.source") else label_of(name)


@contextmanager
def blame(key: str, name: str) -> Iterator[None]:
    """Run the user's code in its file's folder, and report an exception in it by file and line."""
    file = name.rpartition(":")[0]
    _running.append((_account(key, name), Path(file).parent))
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
    finally:
        _running.pop()


def load_function(key: str, name: str) -> Callable[..., Any]:
    """Import the file once for each setting, as a script would be: it may import its neighbours."""
    file, _, function = name.rpartition(":")
    module_name = f"_hyperprune_user_{digest([_account(key, name), file])}"
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, file, loader=_Loader(module_name, file))
        if not Path(file).is_file() or spec is None or spec.loader is None:
            raise InputError(f"{key}: {file} does not exist. Check the path.")
        _start_afresh(Path(file).parent)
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


def _start_afresh(folder: Path) -> None:
    """The data's code and the model's may each have a `utils.py`, and must each get their own."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    sys.path.insert(0, str(folder))
    ours = [
        name
        for name, module in list(sys.modules.items())
        if type(getattr(module, "__loader__", None)) is _Loader
    ]
    for name in ours:
        top = name.partition(".")[0]
        if (folder / f"{top}.py").is_file() or (folder / top).is_dir():
            del sys.modules[name]

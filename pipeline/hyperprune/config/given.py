"""A structure file that the method `given` is to cut, as far as it can be read without the model."""

import json
from pathlib import Path
from typing import Any

from hyperprune.config.fields import SettingError
from hyperprune.errors import InputError

FORMAT = 2  # written only where more than width was allowed or chosen
STRUCTURE = "structure.json"
KEY = "search.structure"


def structure_file(key: str, given: str | None) -> str:
    """`given` may be the folder of a search, or of its variant."""
    if given is None:
        raise SettingError(key, f"is missing. The method `given` needs the path of a {STRUCTURE}.")
    for path in (Path(given), Path(given, STRUCTURE), Path(given, "search", STRUCTURE)):
        if path.is_file():
            try:
                read_given(path)
            except InputError as error:
                raise SettingError(key, str(error)) from None
            return str(path)
    raise SettingError(key, f"{given} is no {STRUCTURE}, and holds none. Check the path.")


def read_given(path: Path) -> dict[str, Any]:
    """A file that was written by hand needs only `kept`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Correct it.") from None
    kept = content.get("kept") if isinstance(content, dict) else None
    if not isinstance(kept, dict) or not all(map(_whole_numbers, kept.values())):
        raise InputError(f'{path}: needs "kept", with a list of the units that stay for each group. Give it.')
    size = content.get("input_size")
    problems = {
        "was written by a later release. Upgrade hyperprune.": content.get("format", 1) not in (1, FORMAT),
        'has "members", as a federated search writes. Remove them to cut the shared structure.': content.get(
            "members"
        ),
        'has an "input_size" that is no [HEIGHT, WIDTH]. Give that, or null.': size is not None
        and not (_whole_numbers(size) and len(size) == 2 and min(size) > 0),
        'has a "precision" other than "fp32" and "int8". Use one of them.': content.get("precision", "fp32")
        not in ("fp32", "int8"),
    }
    for problem in filter(problems.get, problems):
        raise InputError(f"{path}: {problem}")
    return content


def levers_needed(content: dict[str, Any]) -> list[str]:
    """Those beyond width."""
    used = {
        "depth": not all(content["kept"].values()),
        "resolution": content.get("input_size"),
        "int8": content.get("precision") == "int8",
    }
    return list(filter(used.get, used))


def _whole_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(type(each) is int for each in values)

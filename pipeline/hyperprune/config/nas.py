"""Architecture search: the settings of its methods, and telling such a run from one that prunes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperprune.config.fields import SettingError, setting
from hyperprune.config.model import SPACE_NAMES, ModelConfig
from hyperprune.config.spaces import SPACES, Genotype
from hyperprune.config.text import MAX_DEPTH, check_size, read_small
from hyperprune.errors import InputError

SAMPLERS = ("random", "evolution", "sng")


@dataclass
class MethodConfig:
    """What one entry of `search.methods` reads."""


@dataclass
class GivenConfig(MethodConfig):
    genotype: Any = setting(None, "`given`: a genotype, a JSON file that holds one, or `darts_v2`.")


@dataclass
class SupernetConfig(MethodConfig):
    supernet_width: int | None = setting(None, "Default: `model.space.width`.", least=2, most=4096)
    supernet_depth: int | None = setting(None, "Default: `model.space.depth`.", least=1, most=200)


@dataclass
class PathsConfig(SupernetConfig):
    paths: str = setting(
        "uniform",
        "How the supernet's training picks paths: `uniform`, `fair`, or `guided` by the sampler.",
        choices=("uniform", "fair", "guided"),
    )
    guide_every: str = setting(
        "step", "`guided`: a new path each `step` or `epoch`.", choices=("step", "epoch")
    )
    sampler: str = setting(
        "evolution", "`random`, `evolution`, or `sng`, which learns a distribution.", choices=SAMPLERS
    )


@dataclass
class RankedConfig(PathsConfig):
    ranked_paths: int = setting(
        16, "Random paths within the budget, on which the supernet's ranking is checked.", least=0
    )
    ranking_epochs: int = setting(
        0, "Train each of those alone for so many epochs, and compare that ranking too.", least=0
    )


@dataclass
class OneShotConfig(RankedConfig):
    queries: int = setting(200, "`oneshot`: candidates to score.", least=1)


def searches_operations(model: ModelConfig) -> bool:
    """A space is searched, unless the weights are a network that was found in it: that one is pruned."""
    if not (model.name in SPACE_NAMES or model.supernet):
        return False
    weights = Path(model.weights or "")
    try:
        card = json.loads(((weights if weights.is_dir() else weights.parent) / "model.json").read_bytes())
        return model.weights is None or "genotype" not in card["options"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return True


def read_genotype(key: str, given: Any, model: ModelConfig) -> Genotype:
    """In its usual form. A structure file serves too. One for the user's supernet is left to `prepare`."""
    space, place = SPACES[model.name](model.space) if model.name in SPACES else None, ""
    if given is None:
        raise SettingError(key, "is missing. The method `given` needs one.")
    try:
        if isinstance(given, str) and given.lower().endswith(".json"):
            text = read_small(Path(given))
            place = f"{given}: "
            given = _parse_json(text)
        elif isinstance(given, dict):
            given = given.get("genotype", given)
        return space.genotype(space.parse(given)) if space else given
    except InputError as error:
        raise SettingError(key, f"{place}{error}") from None


def _parse_json(text: str) -> Any:
    try:
        value = json.loads(text.replace("\xa0", " "))
    except RecursionError:
        raise InputError(f"is nested over {MAX_DEPTH} levels deep, the limit. Check the path.") from None
    except ValueError as error:
        raise InputError(f"is not valid JSON ({error}). Correct it.") from None
    value = value.get("genotype", value) if isinstance(value, dict) else value  # of a structure file
    check_size(value)
    return value

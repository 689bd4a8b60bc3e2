"""The method `given`: a structure from a file, made sure to be one of this network."""

import logging
from pathlib import Path
from typing import Any

from hyperprune.config.fields import SettingError
from hyperprune.config.given import KEY, read_given
from hyperprune.errors import InputError, suggest
from hyperprune.search.targets import Form
from hyperprune.store.structures import Chosen
from hyperprune.structure import ChannelSpace, Cost, Structure, count_cost
from hyperprune.structure.calls import Call
from hyperprune.structure.copying import duplicate
from hyperprune.structure.resolution import resizing

log = logging.getLogger("hyperprune")


def given(path: Path, space: ChannelSpace, example: Call) -> tuple[Chosen, Cost[int]]:
    """`space` has the network's groups of channels, and its branches if the file may name any."""
    content = read_given(path)
    size = content.get("input_size") and tuple(content["input_size"])
    try:
        structure = Structure(_kept(content, space))
        cut = space.cut(structure)
        form = Form(size, resizing(space.model, example, size)) if size else Form()
    except InputError as error:
        raise SettingError(KEY, f"{path}: {error}") from None
    smaller = cut.then(form.resize).apply(duplicate(space.model))
    cost = count_cost(smaller, example) if size else space.cost(structure)
    return Chosen(structure, None, size, content.get("precision") == "int8"), cost


def _kept(content: dict[str, Any], space: ChannelSpace) -> dict[str, Any]:
    """A search that had only one of width and depth names only those groups, and the others stay whole."""
    kept, groups = content["kept"], {group.name: group for group in space.groups}
    for name in kept.keys() - groups.keys():
        raise InputError(
            f"{name!r} is no group of this network, or search.exclude keeps it whole. {suggest(name, groups)}"
        )
    listed = content.get("groups")
    for entry in (each for each in listed if isinstance(each, dict)) if isinstance(listed, list) else ():
        if (group := groups.get(str(entry.get("name")))) and entry.get("width", group.width) != group.width:
            raise InputError(
                f"{group.name!r} had {entry['width']} channels, and here has {group.width}. "
                "Use a structure of this network."
            )
    kinds = {groups[name].branch for name in kept}
    return {name: range(group.units) for name, group in groups.items() if group.branch not in kinds} | kept


def note_stale_counts(path: Path, space: ChannelSpace, structure: Structure) -> None:
    """The file's `groups` and `blocks` only describe `kept`, and are easily edited in its place."""
    content, widths = read_given(path), space.widths(structure)
    try:
        stale = [each["name"] for each in content.get("groups", ()) if each["kept"] != widths[each["name"]]]
        stale += [name for name in content.get("blocks", {}).get("removed", ()) if widths[name]]
    except (AttributeError, KeyError, TypeError):
        stale = ["some groups"]
    if stale:
        log.warning(
            '%s: "groups" or "blocks" disagree with "kept" about %s. Only the lists in "kept" count.',
            *(path.name, ", ".join(stale[:3])),
        )

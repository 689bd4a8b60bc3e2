"""The one way in which stages trace a classifier, so that all find the same groups."""

from collections.abc import Sequence

from hyperprune.models.model import Model
from hyperprune.structure import ChannelSpace, trace
from hyperprune.structure.calls import Call


def example_of(model: Model) -> Call:
    """For its `net`."""
    return Call([model.normalise(model.example())])


def space_of(model: Model, exclude: Sequence[str], levers: Sequence[str] = ("width",)) -> ChannelSpace:
    return trace(
        model.net, example_of(model).args[0], exclude, depth="depth" in levers, width="width" in levers
    )

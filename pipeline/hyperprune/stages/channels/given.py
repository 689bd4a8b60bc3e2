"""Take a structure from the user's file, in place of a search."""

import logging

from hyperprune.config.budget import short
from hyperprune.plan.settings import Given
from hyperprune.search import given as method
from hyperprune.stages.channels.spaces import example_of, space_of
from hyperprune.stages.context import Context
from hyperprune.store.structures import save_structure

log = logging.getLogger("hyperprune")


def given(context: Context, settings: Given) -> None:
    dense, file = context.model("model"), context.file(settings.structure)
    space = space_of(dense, settings.exclude, settings.levers)
    chosen, cost = method.given(file, space, example_of(dense))
    context.record({"macs": cost.macs, "params": cost.params})
    log.info("%s has %s MACs and %s parameters", file.name, short(cost.macs), short(cost.params))
    if context.leads:
        save_structure(space, context.output, chosen, cost=cost)

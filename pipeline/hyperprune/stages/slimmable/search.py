"""Write down the widths' structures, which were fixed before pretraining."""

from hyperprune.plan.settings import Narrow
from hyperprune.stages.context import Context
from hyperprune.store.structures import Chosen, save_structure
from hyperprune.structure import trace
from hyperprune.structure.slimming import leading


def search(context: Context, settings: Narrow) -> None:
    model = context.model("model")
    space = trace(model.net, model.normalise(model.example()))
    if context.leads:
        members = [Chosen(leading(space, width), None) for width in (1, *settings.widths)]
        save_structure(space, context.output, members[0], members)

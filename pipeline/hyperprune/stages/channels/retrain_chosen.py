"""Retrain where the search had a goal or a choice of levers, and so may have cut nothing."""

import logging

from hyperprune.config.budget import Budget
from hyperprune.config.levers import INT8
from hyperprune.files import read_json
from hyperprune.plan.settings import RetrainChosen
from hyperprune.stages.channels.retrain import retrain
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.stages.shipping import require_size
from hyperprune.store import structures
from hyperprune.store.members import Member

log = logging.getLogger("hyperprune")


def retrain_chosen(context: Context, settings: RetrainChosen) -> None:
    used = read_json(context.input("search") / structures.STRUCTURE, structures.FORMAT)["levers"]
    if set(used) - {INT8}:
        retrain(context, settings)
    else:
        log.info("nothing was cut or resized, so there is nothing to retrain")
        deliver(context, context.model("model"), [Member()])
    if context.leads and INT8 not in used:
        require_size(context.output, Budget.parse(settings.budget))

"""Check the data, the space and every budget."""

import logging

from hyperprune.config.budget import Budget, short
from hyperprune.config.fields import SettingError
from hyperprune.config.spaces import SPACES
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.models.classifier import Card, Classifier
from hyperprune.models.supernets import in_space
from hyperprune.nas.costs import RESOURCES, Costs
from hyperprune.nas.samplers import Sampler
from hyperprune.plan.jobs import Job
from hyperprune.plan.settings import PrepareNas
from hyperprune.stages.prepare import check_weights, finish, read
from hyperprune.store.folder import fresh_network

log = logging.getLogger("hyperprune")


def prepare(job: Job, settings: PrepareNas) -> None:
    """The space is tried as the supernet that the weights are for, or else as a small network of it."""
    space = SPACES[settings.model.name](settings.model.space)
    small = {"space": settings.space, "genotype": space.genotype(space.plainest())}
    start = read(job, settings, settings.supernet or small)
    check_weights(job, settings, start, keeps_head=True)
    _check_space(start.model.card, job, settings)
    drawn = Sampler(space.slots, 0).propose(space.valid) or space.plainest()
    card = in_space(start.model.card, space=settings.space, genotype=space.genotype(drawn))
    finish(job, settings, start, Classifier(fresh_network(card), card))


def _check_space(card: Card, job: Job, settings: PrepareNas) -> None:
    if settings.validated and DataInfo.load(job.staged / "data").counts["val"] < 2:
        raise SettingError(
            "data.validation", f"leaves {settings.validated[0]} nothing to score on. Raise it."
        )
    costs = Costs(in_space(card, space=settings.space))
    macs, params = ([short(costs.extreme(resource, pick)) for pick in (min, max)] for resource in RESOURCES)
    log.info("networks of %s have %s to %s MACs, and %s to %s parameters", card.name, *macs, *params)
    for key, budget in settings.budgets.items():
        try:
            costs.limit(Budget.parse(budget), card.name)
        except InputError as error:
            raise SettingError(key, str(error)) from None

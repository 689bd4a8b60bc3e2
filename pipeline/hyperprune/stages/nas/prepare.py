"""Check the data, the space and every budget."""

import logging
from pathlib import Path

from hyperprune.config.budget import Budget, amount, short
from hyperprune.config.fields import SettingError
from hyperprune.config.spaces import SPACES
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.models.choice import mixing
from hyperprune.models.model import Card
from hyperprune.models.supernets import in_space
from hyperprune.models.zoo import Build, builder
from hyperprune.nas.costs import Costs, Price
from hyperprune.nas.latency import Timer, network_of
from hyperprune.nas.limits import Limit
from hyperprune.nas.samplers import Sampler
from hyperprune.plan.jobs import Job
from hyperprune.plan.settings import PrepareNas
from hyperprune.runtimes.table import TABLE
from hyperprune.stages.feasibility import unchanged
from hyperprune.stages.nas.own import even, own_supernet
from hyperprune.stages.prepare import check_export, check_weights, finish, read

log = logging.getLogger("hyperprune")


def prepare(job: Job, settings: PrepareNas) -> None:
    """A space of ours is tried as the supernet that the weights are for, or else as a small network of it."""
    build = None
    if settings.model.name in SPACES:
        space = SPACES[settings.model.name](settings.model.space)
        small = {"space": settings.space, "genotype": space.genotype(space.plainest())}
        start = read(job, settings, settings.supernet or small)
    else:
        start, build = read(job, settings, {}), builder(settings.model.name)
        start = start._replace(model=own_supernet(start.model))
        with mixing(even(start.model)):
            check_export(job, settings, start.model)
    check_weights(job, settings, start, keeps_head=True)
    card = in_space(start.model.card, space=settings.space)
    costs = Costs(card, build)
    _check_space(card, costs, build, job, settings)
    drawn = Sampler(costs.space.slots, 0).propose(costs.space.valid) or costs.space.plainest()
    finish(job, settings, start, network_of(card, drawn, build))


def _check_space(card: Card, costs: Costs, build: Build | None, job: Job, settings: PrepareNas) -> None:
    if settings.validated and DataInfo.load(job.staged / "data").counts["val"] < 2:
        raise SettingError(
            "data.validation", f"leaves {settings.validated[0]} nothing to score on. Raise it."
        )
    for label, genotype in settings.genotypes.items():
        try:
            costs.space.parse(genotype)
        except InputError as error:
            raise SettingError("search.genotype", f"of {label}: {error}") from None
    if build is not None:
        log.info("%s is a supernet of %d choices", card.name, len(costs.space.edges))
    macs, params = ([short(costs.extreme(each, pick)) for pick in (min, max)] for each in costs.prices)
    log.info("networks of %s have %s to %s MACs, and %s to %s parameters", card.name, *macs, *params)
    prices = costs.prices | ({"latency": _latency(card, build, job, settings)} if settings.timed else {})
    for key, text in settings.budgets.items():
        try:
            Limit.of_budget(prices[(budget := Budget.parse(text)).resource], budget, card.name)
        except InputError as error:
            raise SettingError(key, str(error)) from None


def _latency(card: Card, build: Build | None, job: Job, settings: PrepareNas) -> Price:
    timer, earlier = Timer(card, build, settings.latency), Path(job.prepared, TABLE)
    if settings.latency.table:
        price = timer.load(Path(job.files[settings.latency.table]))
    elif earlier.exists() and unchanged(job, "latency", "space"):
        price = timer.load(earlier)
    else:
        price = timer.price()
    timer.save(price, job.staged / TABLE)
    times = (amount(price.of(price.extreme(pick)), "latency") for pick in (min, max))
    log.info("they take about %s to %s in %s", *times, settings.latency.runtime)
    return price

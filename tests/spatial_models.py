"""Fitting a segmenter or a detector to its data, as `prepare` does."""

from hyperprune.config.load import load_config
from hyperprune.data.prepare import prepare_data
from hyperprune.given.conventions import check_conventions
from hyperprune.given.sources import source_for
from hyperprune.models.heads import new_layers
from hyperprune.plan.families import make_plan
from hyperprune.plan.jobs import PREPARE


def fitted_for(task, source, into, data, trains, model):
    """The checked network, and those of the given weights that it takes."""
    given = {"task": task, "model": model, "data": {"source": str(source), **(data or {})}}
    jobs = make_plan(load_config([], [given | {"output": str(into)}])).jobs.values()
    settings = next(job.settings for job in jobs if job.stage == PREPARE)
    origin, folder = source_for(settings, None), into / f"data{len(list(into.glob('data*')))}"
    info = prepare_data(settings.data, folder, origin.intake(), task=task)
    network, weights = origin.fit(info, settings.data)
    check_conventions(network, origin, folder, not new_layers(network, weights), trains)
    return network, weights

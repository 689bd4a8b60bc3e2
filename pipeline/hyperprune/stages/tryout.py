"""`prepare`'s trial of the user's parts, and of the structures that they give."""

from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from hyperprune.config.training import TrainConfig
from hyperprune.models.model import Model
from hyperprune.objectives.tasks import TASKS
from hyperprune.plan.jobs import Job
from hyperprune.plan.settings import Prepare, PrepareChannels
from hyperprune.protocols import Replica
from hyperprune.pruning.tryout import Tryout
from hyperprune.search.given import given, note_stale_counts
from hyperprune.stages.channels.spaces import example_of, space_of
from hyperprune.stages.context import data_in
from hyperprune.structure.copying import duplicate

_EXAMPLES = 8


def try_parts(model: Model, job: Job, settings: Prepare) -> None:
    if not (settings.parts or settings.augment):
        return
    data = data_in(job.staged / "data", Replica(), asdict(settings.data))
    info, traced = data.info, cache(partial(space_of, model, getattr(settings, "exclude", ())))
    task = TASKS[info.task](info, duplicate(model).eval())
    batch, objective = next(data.feed(_EXAMPLES, 0)), task.objective(TrainConfig())
    Tryout(model, objective, task.with_targets, batch, info, settings.augment, traced).run(settings.parts)


def try_structures(model: Model, job: Job, settings: PrepareChannels) -> None:
    for known, levers in settings.structures.items():
        space, file = space_of(model, settings.exclude, levers), Path(job.files[known])
        note_stale_counts(file, space, given(file, space, example_of(model))[0].structure)

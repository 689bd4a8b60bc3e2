"""Check the data, and that the model can serve as a backbone at each width."""

from hyperprune.errors import InputError
from hyperprune.models.widths import Widths
from hyperprune.plan.jobs import Job
from hyperprune.plan.settings import PrepareBackbone
from hyperprune.stages.feasibility import check_budgets
from hyperprune.stages.prepare import check_weights, finish, read
from hyperprune.store.norms import save_norms


def prepare(job: Job, settings: PrepareBackbone) -> None:
    source, model, weights = start = read(job, settings, labels_optional=settings.labels_optional)
    widths = Widths(model, settings.widths)
    if settings.probes and getattr(model.net.get_submodule(widths.head), "bias", None) is None:
        raise InputError(f"model.name: {widths.head} has no bias, which a probe needs. Give it one.")
    if weights and not settings.pretrains:
        widths.load_norms(source.narrow)
    save_norms(source.narrow, job.staged)
    check_weights(
        job, settings, start, not (start.new_layers() or settings.probes or settings.labels_optional)
    )
    check_budgets(model, job, settings)
    finish(job, settings, start)

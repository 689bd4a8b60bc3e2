"""Check the data, and that the model can serve as a backbone at each width."""

from hyperprune.errors import InputError
from hyperprune.models.heads import rows_for, with_rows
from hyperprune.models.weights import Weights
from hyperprune.models.widths import Widths
from hyperprune.plan.jobs import Job
from hyperprune.plan.settings import PrepareBackbone
from hyperprune.stages.feasibility import check_budgets
from hyperprune.stages.prepare import Start, check_weights, finish, read
from hyperprune.store.norms import save_norms


def prepare(job: Job, settings: PrepareBackbone) -> None:
    _, model, weights = start = read(job, settings, labels_optional=settings.labels_optional)
    widths = Widths(model, settings.widths)
    if settings.probes and getattr(model.net.get_submodule(widths.head), "bias", None) is None:
        raise InputError(f"model.name: {widths.head} has no bias, which a probe needs. Give it one.")
    narrow = _narrow(start, widths)
    if weights and (not settings.pretrains or narrow.keys() >= set(settings.widths)):
        widths.load_norms(narrow)
    save_norms(narrow, job.staged)
    replaced = settings.probes or (settings.labels_optional and settings.pretrains)
    check_weights(job, settings, start, not (start.new_layers() or replaced))
    check_budgets(model, job, settings)
    finish(job, settings, start)


def _narrow(start: Start, widths: Widths) -> dict[float, Weights]:
    """What the narrow widths are given. Their heads stay or go with the full width's, and get its classes."""
    source, head = start.source, {f"{widths.head}.{name}": [0] for name in ("weight", "bias")}
    if f"{widths.head}.weight" not in start.weights:
        return widths.without_heads(source.narrow)
    rows = source.named and rows_for(source.named, start.model.card.classes)
    return {width: with_rows(own, head, rows) if rows else own for width, own in source.narrow.items()}

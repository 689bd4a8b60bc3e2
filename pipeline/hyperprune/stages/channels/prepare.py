"""Check the data, the model and every budget."""

from hyperprune.config.fields import SettingError
from hyperprune.models.widths import lacks_head
from hyperprune.plan.jobs import Job
from hyperprune.plan.settings import PrepareChannels
from hyperprune.stages.feasibility import check_budgets
from hyperprune.stages.prepare import check_weights, finish, read


def prepare(job: Job, settings: PrepareChannels) -> None:
    start = read(job, settings)
    new = start.new_layers()
    check_weights(job, settings, start, keeps_head=not new)
    solved = not settings.clients and lacks_head(start.model, start.weights)
    if new and not (settings.pretrains or solved):
        raise SettingError(
            "pretrain.epochs",
            f"is 0, but the weights give no {', '.join(new[:3])} for these labels, so the network would "
            "only guess. Set it above 0.",
        )
    check_budgets(start.model, job, settings, trained=start.source.trained and not new)
    finish(job, settings, start)

"""A job's supernet, ready to score paths."""

from functools import cache
from itertools import islice

from hyperprune.models.model import Model
from hyperprune.nas.supernet import Supernet
from hyperprune.protocols import Batch
from hyperprune.stages.context import Context


def supernet_of(context: Context, model: Model) -> Supernet:
    @cache
    def calibration() -> list[Batch]:
        """The same whole batches in every process and stage, so export has the scored statistics."""
        data = context.alone
        feed = data.feed(
            min(context.inference_batch // 2, data.info.counts["train"]), context.settings.seed or 0
        )
        return list(islice(feed, context.settings.recalibrate))

    return Supernet(model, context.objective(context.settings.train), calibration)

"""More supervised training of all widths."""

from hyperprune.objectives.training import steps_of
from hyperprune.objectives.widths import ClassifyWidths
from hyperprune.plan.settings import RetrainWidths
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import writing
from hyperprune.stages.slimmable.widths import deliver_widths, widths_of


def retrain(context: Context, settings: RetrainWidths) -> None:
    widths = widths_of(context, settings.widths)
    if settings.train.epochs and context.data.info.labelled:
        config = context.training(settings.train, widths.model)
        steps = steps_of(config, context.data.info.counts, given=True)
        engine = writing(
            context, lambda within: deliver_widths(within, widths, widths.extract_all(), onnx=False)
        )
        task = ClassifyWidths(widths, config, settings.inplace, steps, context.objective(config))
        engine.fit(task, context.data, steps)
    deliver_widths(context, widths, widths.extract_all())

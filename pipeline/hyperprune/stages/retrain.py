"""Retrain an exported network, or the dense one as a control."""

from hyperprune.config.training import RetrainConfig
from hyperprune.models.classifier import Classifier
from hyperprune.stages.context import Context
from hyperprune.store.folder import apply_cuts
from hyperprune.tasks.classify import Classify, course_of


def retrain(context: Context) -> None:
    model = context.model("model")
    from_scratch = context.settings["train"].get("mode") == "scratch"
    config = context.training(RetrainConfig, None if from_scratch else model)

    if config.epochs:
        if from_scratch:
            model = _reinitialised(model, context)
        teacher = (context.model("dense"), config.distill) if config.distill.alpha else None
        course = course_of(config, context.data.info.counts)
        context.engine.fit(Classify(model, config, course.total, teacher), context.data, course)

    context.deliver(model)


def _reinitialised(model: Classifier, context: Context) -> Classifier:
    """The architecture's own initialisation, cut, and scaled up for the inputs that each layer lost."""
    net = context.fresh_network(model.card)
    fan_in = {name: weight[0].numel() for name, weight in net.named_parameters() if weight.ndim > 1}
    for name, weight in apply_cuts(net, model.card.cuts).named_parameters():
        if name in fan_in and name.endswith("weight"):
            weight.data *= (fan_in[name] / weight[0].numel()) ** 0.5
    return Classifier(net, model.card).place(context.replica.device)

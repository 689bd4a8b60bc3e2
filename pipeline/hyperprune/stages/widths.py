"""What search, export and retrain do with a backbone's widths."""

import logging
from collections.abc import Sequence

import torch

from hyperprune.config.fields import restore
from hyperprune.config.slimmable import SlimmableConfig, member_name
from hyperprune.config.training import RetrainConfig
from hyperprune.errors import HyperpruneError
from hyperprune.models.classifier import Classifier
from hyperprune.models.widths import Widths
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.stages.probe import probe
from hyperprune.store.members import Member
from hyperprune.store.norms import read_norms, save_norms
from hyperprune.store.structures import Chosen, save_structure
from hyperprune.structure import trace
from hyperprune.structure.slimming import leading
from hyperprune.structure.space import TOLERANCE
from hyperprune.tasks.classify import course_of
from hyperprune.tasks.features import Backbones
from hyperprune.tasks.widths import ClassifyWidths

log = logging.getLogger("hyperprune")


def widths_of(context: Context) -> Widths:
    widths = Widths(context.model("model"), context.settings["widths"])
    widths.load_norms(read_norms(context.input("model")))
    return widths.eval()


def search_widths(context: Context) -> None:
    """The structures were fixed before pretraining. This writes them down."""
    model = context.model("model")
    space = trace(model.net, model.normalise(model.example()))
    if context.leads:
        members = [Chosen(leading(space, width), None) for width in (1, *context.settings["widths"])]
        save_structure(space, context.output, members[0], members)


@torch.no_grad()
def export_widths(context: Context) -> None:
    widths, images = widths_of(context), next(context.batches("train")).inputs
    models, gap = [widths.extract(number) for number in range(len(widths))], 0.0
    for number, model in enumerate(models):
        require_finite(context, model, f"the network {member_name(widths.widths[number])}")
        for run, own in ((widths.logits, model), (widths.features, Backbones([model]))):
            expected = run(number, images)
            gap = max(float((own(images) - expected).abs().max() / expected.abs().max().clamp_min(1)), gap)
    if not gap <= TOLERANCE:
        raise HyperpruneError(
            f"a width's outputs differ from the slimmable network's by {gap:.2g}. Check the model."
        )
    context.record({"masked_gap": gap})
    log.info("the slimmable and the cut networks differ by at most %.1e", gap)
    _deliver_widths(context, widths, models, onnx=False)


def retrain_backbone(context: Context) -> None:
    """A probe, or more supervised training of all widths."""
    settings = context.settings
    widths = widths_of(context) if "widths" in settings else Widths(context.model("model"))
    if "probe" not in settings and settings["train"]["epochs"] and context.data.info.labelled:
        config = context.training(RetrainConfig, widths.model)
        course, slimmable = (
            course_of(config, context.data.info.counts, given=True),
            restore(SlimmableConfig, settings["inplace"]),
        )
        context.engine.fit(ClassifyWidths(widths, config, slimmable, course), context.data, course)
    models = [widths.extract(number) for number in range(len(widths))]
    if "probe" in settings and context.data.info.labelled:
        probe(context, Backbones(models), widths)
    if "widths" in settings:
        _deliver_widths(context, widths, models)
    else:
        deliver(context, models[0], [Member()])


def _deliver_widths(
    context: Context, widths: Widths, models: Sequence[Classifier], onnx: bool = True
) -> None:
    cuts, channels = [None, *(cut.to_json() for cut in widths.cuts)], widths.channels or [{}]
    members = [
        Member(member_name(w), widths=own, cut=cut)
        for w, own, cut in zip(widths.widths, channels, cuts, strict=True)
    ]
    deliver(
        context,
        models[0],
        [Member(), *members],
        onnx,
        dict(zip(map(member_name, widths.widths), models, strict=True)),
    )
    if context.leads:
        save_norms(widths.norms(), context.output)

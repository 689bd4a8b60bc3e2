"""Cut each width out, and check it against the slimmable network."""

import logging

import torch

from hyperprune.config.slimmable import member_name
from hyperprune.errors import HyperpruneError
from hyperprune.objectives.features import Backbones
from hyperprune.plan.settings import Narrow
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.slimmable.widths import deliver_widths, widths_of
from hyperprune.structure.space import TOLERANCE

log = logging.getLogger("hyperprune")


@torch.no_grad()
def export(context: Context, settings: Narrow) -> None:
    widths, images = widths_of(context, settings.widths), next(context.batches("train")).inputs
    models, gap = widths.extract_all(), 0.0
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
    log.debug("the slimmable and the cut networks differ by at most %.1e", gap)
    deliver_widths(context, widths, models, onnx=False)

"""Build the network that a search found."""

import logging

import torch

from hyperprune.errors import HyperpruneError
from hyperprune.files import read_json
from hyperprune.models.model import Model
from hyperprune.models.supernets import in_space
from hyperprune.plan.settings import Space
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.stages.nas.scoring import supernet_of
from hyperprune.store.folder import read_card
from hyperprune.store.genotypes import FORMAT, read_found
from hyperprune.store.members import Member
from hyperprune.store.structures import STRUCTURE
from hyperprune.structure import count_cost
from hyperprune.structure.space import TOLERANCE

log = logging.getLogger("hyperprune")


def export(context: Context, settings: Space) -> None:
    """The stand-alone network, with the supernet's weights if the job is given one."""
    card, genotype = read_card(context.prepared), read_found(context.input("search"))
    card = in_space(card, space=settings.space, genotype=genotype)
    model = Model(context.fresh_network(card), card).place(context.replica.device).eval()
    priced = read_json(context.input("search") / STRUCTURE, FORMAT)["macs"]
    if (macs := count_cost(model, model.example()).macs) > priced:
        raise HyperpruneError(
            f"the network has {macs:,} MACs, and the search counted {priced:,}, so it may break its budget. "
            "Make each Choice's cost independent of what the others choose."
        )
    if "model" in context.job.inputs:
        supernet, images = supernet_of(context, context.model("model")), next(context.batches("train")).inputs
        with supernet.calibrated(supernet.space.parse(genotype)) as path, torch.no_grad():
            weights = supernet.net.state_dict()
            model.net.load_state_dict({name: weights[name] for name in model.net.state_dict()})
            expected = path(images)
            gap = float((model(images) - expected).abs().max() / expected.abs().max().clamp_min(1))
        require_finite(context, model)
        if not gap <= TOLERANCE:
            raise HyperpruneError(
                f"the network's logits differ from its path's by {gap:.2g}. Check the supernet."
            )
        context.record({"masked_gap": gap})
        log.debug("the supernet's and the network's logits differ by at most %.1e", gap)
    deliver(context, model, [Member()], onnx=False)

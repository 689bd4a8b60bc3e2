"""Adding a constant to each class's logits, so that its saved files do so too."""

from dataclasses import replace

import torch
from torch import Tensor

from hyperprune.models.model import Model
from hyperprune.structure import Cut
from hyperprune.structure.copying import in_mode
from hyperprune.structure.offset import Offset


@torch.no_grad()
def add_to_logits(model: Model, offsets: Tensor) -> None:
    """Fold them into the bias that a trial shows to act on the logits alone, or else add them to the card."""
    if not offsets.any():
        return
    images = model.example()
    trial = torch.linspace(-1, 1, len(offsets), device=images.device)
    with in_mode(model, False):
        wanted = (model(images).movedim(1, -1) + trial).movedim(-1, 1).log_softmax(1)
        for bias in reversed([each for each in model.parameters() if each.shape == offsets.shape]):
            given = bias.clone()
            bias.add_(trial)
            acts = torch.allclose(model(images).log_softmax(1), wanted, atol=1e-3)
            bias.copy_(given + acts * offsets.to(given))
            if acts:
                return
    cut = Cut({}, {}, edits=(Offset(tuple(offsets.tolist())),))
    cut.apply(model.net)
    model.card = replace(model.card, cuts=[*model.card.cuts, cut.to_json()])

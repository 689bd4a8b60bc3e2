"""What a network returns, where that is not one logit for each class."""

from collections.abc import Callable

import torch

from hyperprune.errors import InputError
from hyperprune.given.detector import check_detector
from hyperprune.given.segmenter import check_segmenter
from hyperprune.models.model import Card, Model
from hyperprune.runtimes.onnx_file import output_names
from hyperprune.structure.calls import tensors_in

# By task: each refuses a network that returns the wrong thing, and gives its card.
OUTPUT_CHECKS: dict[str, Callable[[Model], Card]] = {
    "segmentation": check_segmenter,
    "detection": check_detector,
}


@torch.no_grad()
def outputs_of(model: Model) -> dict[str, list[int]]:
    """Each tensor's name in the ONNX file, and its shape for one example."""
    place, (two, three) = f"model.name: {model.card.name}", (model(model.example(n)) for n in (2, 3))
    shapes, again = ([list(x.shape) for x in tensors_in(each)] for each in (two, three))
    if not any(x.is_floating_point() for x in tensors_in(two)):
        raise InputError(f"{place} returns no tensor of floats to imitate. Have it return its raw outputs.")
    if again != [[3, *shape[1:]] for shape in shapes] or any(shape[:1] != [2] for shape in shapes):
        raise InputError(
            f"{place} returns shapes {shapes[:6]} for 2 pictures and {again[:6]} for 3. To be imitated, "
            "each tensor needs a row for each picture, and no other size may vary. Have it return its raw "
            "outputs, before any selection such as non-maximum suppression."
        )
    return dict(zip(output_names(two), (shape[1:] for shape in shapes), strict=True))

"""What a network's time goes to, and which lever saved how much. Neither is worth losing a result for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from pathlib import Path

from torch import Tensor

from hyperprune.config.levers import INT8
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import gist
from hyperprune.files import write_json
from hyperprune.models.model import Model
from hyperprune.plan.jobs import FORMAT, PROFILE
from hyperprune.runtimes.breakdown import breakdown
from hyperprune.runtimes.clock import Call
from hyperprune.runtimes.measure import timed_call
from hyperprune.stages.context import Context
from hyperprune.stages.shipping import shipped
from hyperprune.stages.timing import inputs_for
from hyperprune.store.onnx_data import ONNX
from hyperprune.structure import Cut
from hyperprune.structure.copying import duplicate
from hyperprune.structure.removal import Removal

log = logging.getLogger("hyperprune")
ORDER = ("depth", "width", "resolution", INT8)


@contextmanager
def optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s could not be measured (%s), so the report goes without.", what, gist(error))


def save_profile(inputs: Tensor, folder: Path, config: LatencyConfig, ms: float, output: Path) -> None:
    """Of the file that `folder` ships, in milliseconds that add up to `ms`."""
    if config.runtime != "onnxruntime" or not (file := shipped(folder)):
        return
    with optional("Where the time goes"):
        shares = breakdown(file, folder / ONNX, inputs.cpu().contiguous().numpy(), config)
        times = {by: {name: share * ms for name, share in each.items()} for by, each in shares.items()}
        write_json(output / PROFILE, times, FORMAT)


def in_between(context: Context, config: LatencyConfig, levers: list[str]) -> list[Call]:
    """The dense network with the first of `levers`, with the first two, and so on, short of all.

    They are not retrained, which changes no time.
    """
    dense, final = context.model("dense"), context.model("model")
    whole = reduce(Cut.then, map(Cut.from_json, final.card.cuts[len(dense.card.cuts) :]), Cut({}, {}))
    removals = tuple(edit for edit in whole.edits if isinstance(edit, Removal))
    cuts = {"depth": Cut({}, {}, whole.folded, removals), "width": replace(whole, edits=removals)}
    calls = []
    for lever, following in pairwise(levers):
        if following == INT8:
            model, file = final, context.input("model") / ONNX
        else:
            model, file = Model(cuts[lever].apply(duplicate(dense.net)), dense.card), None
        calls.append(timed_call(model, inputs_for(context, model), config, file))
    return calls

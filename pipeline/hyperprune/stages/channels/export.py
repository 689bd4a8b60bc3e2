"""Make the cut, check it against the masked network, and recover from it."""

import logging
from dataclasses import replace
from functools import partial

from hyperprune.engine.keeping import snapshot
from hyperprune.models.model import Model
from hyperprune.plan.settings import WIDTH, Export
from hyperprune.pruning.recover import FromSource, Recovered, recover
from hyperprune.stages.channels.spaces import example_of, space_of
from hyperprune.stages.checks import assess, split_name
from hyperprune.stages.context import Context
from hyperprune.stages.members import cut_devices, deliver
from hyperprune.store.folder import WEIGHTS, restore_weights
from hyperprune.store.members import Member
from hyperprune.store.structures import read_structures
from hyperprune.structure import ChannelSpace, Structure
from hyperprune.structure.copying import duplicate
from hyperprune.structure.resolution import resizing

log = logging.getLogger("hyperprune")
_CHECKED_EXAMPLES = 8


def export(context: Context, settings: Export) -> None:
    dense, data = context.model("model"), context.data
    space = space_of(dense, settings.exclude, settings.levers)
    shared, *devices = read_structures(context.input("search"))
    structure = shared.structure
    if cotrained := (context.input("search") / WEIGHTS).exists():
        _take_cotrained(context, dense, space, structure)

    checked = next(context.batches("train")).inputs[:_CHECKED_EXAMPLES]
    structures = {structure, *(devices[client].structure for client in context.hosted if devices)}
    gap = max(space.verify(each, dense.normalise(checked)) for each in structures)
    context.record({"masked_gap": gap})
    log.debug("masked and cut logits differ by at most %.1e", gap)
    cut = space.cut(structure)
    if shared.size:
        cut = cut.then(resizing(space.model, example_of(dense), shared.size))
    card = replace(dense.card, cuts=[*dense.card.cuts, cut.to_json()])
    plain = Model(cut.apply(duplicate(space.model)), card).place(context.replica.device)
    if data.info.clients:
        deliver(context, plain, cut_devices(context, space, shared, devices), onnx=False)
        return
    if settings.levers != WIDTH and structure == space.full() and not (shared.size or cotrained):
        deliver(context, plain, [Member()], onnx=False)
        return

    examples, metric = data.info.counts["train"], context.objective().metric
    calibration = FromSource(
        data, examples, dense.example(1), context.inference_batch, context.seed, settings.recalibrate
    )
    scores, within = partial(assess, context), cut.under("net")
    best = recover(dense, plain, within, calibration, scores, metric, settings.compensate, shown=False)
    _report(context, best)
    deliver(context, best.model, [Member()], onnx=False)
    if "video" in card.options:
        from hyperprune.models.video import idle_shifts

        if idle := idle_shifts(plain.net):
            log.warning("no moving channel is left in these shifts: %s", ", ".join(idle))


def _take_cotrained(context: Context, dense: Model, space: ChannelSpace, structure: Structure) -> None:
    """Give `space` the weights that the search trained, unless their cut is worse than that of its own."""

    def cut_scores() -> dict[str, float]:
        model = Model(space.extract(structure), dense.card).place(context.replica.device)
        return assess(context, model, calibrated=True)

    weights, given = snapshot(space.model), cut_scores()
    restore_weights(space.model, context.input("search") / WEIGHTS)
    metric = context.objective().metric
    if metric.is_worse(trained := cut_scores(), given, strictly=False):
        space.model.load_state_dict(weights)
        log.warning(
            "co-training made the weights worse, so those that it was given are cut: "
            "on %s, they have %s, and the co-trained ones %s. Lower pretrain.lr.",
            *(split_name(context), metric.described(given), metric.described(trained)),
        )


def _report(context: Context, best: Recovered) -> None:
    metric, scores = context.objective().metric, best.scores
    if context.data.info.counts["val"]:
        context.record({f"{kind}_val_{metric.key}": each[metric.key] for kind, each in scores.items()})
    shown = ", ".join(f"{kind} {metric.value(each):{metric.form}}" for kind, each in scores.items())
    choice = f"; keeping the {best.kind} one" if len(scores) > 1 else ""
    label = metric.on(scores[best.kind]).label
    log.debug("%s on %s, straight after the cut: %s%s", label, split_name(context), shown, choice)

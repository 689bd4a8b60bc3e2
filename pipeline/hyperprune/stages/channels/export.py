"""Cut the channels out, check the cut against the masked network, and recover from it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from torch import Tensor

from hyperprune.engine.keeping import is_worse, snapshot
from hyperprune.engine.scores import LABELS, described, merit, metric
from hyperprune.models.classifier import Classifier
from hyperprune.plan.settings import Export
from hyperprune.protocols import Batch
from hyperprune.stages.checks import assess, split_name
from hyperprune.stages.context import Context
from hyperprune.stages.members import cut_devices, deliver
from hyperprune.store.folder import WEIGHTS, restore_weights
from hyperprune.store.members import Member
from hyperprune.store.structures import read_structures
from hyperprune.structure import ChannelSpace, Structure, trace
from hyperprune.structure.compensation import compensate
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import examples_for, refit

log = logging.getLogger("hyperprune")
_CHECKED_EXAMPLES, _COMPENSATION_BATCHES = 8, 20


def export(context: Context, settings: Export) -> None:
    dense, data = context.model("model"), context.data
    space = trace(dense.net, dense.normalise(dense.example()), settings.exclude)
    shared, *devices = read_structures(context.input("search"))
    structure = shared.structure
    if (context.input("search") / WEIGHTS).exists():
        _take_cotrained(context, dense, space, structure)

    checked = next(context.batches("train")).inputs[:_CHECKED_EXAMPLES]
    structures = {structure, *(devices[client].structure for client in context.hosted if devices)}
    gap = max(space.verify(each, dense.normalise(checked)) for each in structures)
    context.record({"masked_gap": gap})
    log.info("masked and cut logits differ by at most %.1e", gap)
    cut = space.cut(structure)
    card = replace(dense.card, cuts=[*dense.card.cuts, cut.to_json()])
    if data.info.clients:
        model = Classifier(space.extract(structure), card).place(context.replica.device)
        deliver(context, model, cut_devices(context, space, shared, devices), onnx=False)
        return

    def batches(count: int) -> Iterator[Batch]:
        return islice(data.feed(min(context.inference_batch, data.info.counts["train"]), context.seed), count)

    models = {"plain": Classifier(space.extract(structure), card).place(context.replica.device)}
    if settings.compensate:
        compensated = models["compensated"] = duplicate(models["plain"])
        compensate(dense.net, compensated.net, cut, batches(_COMPENSATION_BATCHES), partial(_run, dense))
        refitted = models["refitted"] = duplicate(compensated).eval()
        count = min(examples_for(dense, partial(dense, dense.example(1))), data.info.counts["train"])
        inputs = next(data.feed(count, context.seed, "refit")).inputs
        refit(dense.net, refitted.net, cut, partial(dense, inputs), partial(refitted, inputs))
    for kind, model in models.items():
        if kind != "refitted":  # that one has its statistics already
            recalibrate(model, batches(settings.recalibrate), partial(_run, model))

    deliver(context, _best(models, context), [Member()], onnx=False)
    if "video" in card.options:
        from hyperprune.models.video import idle_shifts

        if idle := idle_shifts(models["plain"].net):
            log.warning("no moving channel is left in these shifts: %s", ", ".join(idle))


def _take_cotrained(context: Context, dense: Classifier, space: ChannelSpace, structure: Structure) -> None:
    """Give `space` the weights that the search trained, unless their cut is worse than that of its own."""

    def cut_scores() -> dict[str, float]:
        model = Classifier(space.extract(structure), dense.card).place(context.replica.device)
        return assess(context, model, calibrated=True)

    weights, given = snapshot(space.model), cut_scores()
    restore_weights(space.model, context.input("search") / WEIGHTS)
    if is_worse(trained := cut_scores(), given, strictly=False):
        space.model.load_state_dict(weights)
        log.warning(
            "co-training made the weights worse, so those that it was given are cut: "
            "on %s, they have %s, and the co-trained ones %s. Lower pretrain.lr.",
            *(split_name(context), described(given), described(trained)),
        )


def _run(model: Classifier, batch: Batch) -> Tensor:
    return model(batch.inputs)


def _best(models: dict[str, Classifier], context: Context) -> Classifier:
    """The best by merit, then by loss."""
    scores = {kind: assess(context, model) for kind, model in models.items()}
    best = max(scores, key=lambda kind: (merit(scores[kind]), -scores[kind]["loss"]))
    if context.data.info.counts["val"]:
        context.record({f"{kind}_val_top1": each["top1"] for kind, each in scores.items()})
    name = metric(scores[best])
    shown = ", ".join(f"{kind} {each[name]:.2f}" for kind, each in scores.items())
    choice = f"; keeping the {best} one" if len(models) > 1 else ""
    log.info("%s on %s, straight after the cut: %s%s", LABELS[name], split_name(context), shown, choice)
    return models[best]

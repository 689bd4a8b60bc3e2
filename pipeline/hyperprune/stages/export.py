"""Cut the channels out, check the cut against the masked network, and mend what the cut upset."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from torch import Tensor

from hyperprune.engine.replicas import averaged
from hyperprune.models.classifier import Classifier
from hyperprune.parts import Batch
from hyperprune.stages.context import Context
from hyperprune.stages.members import cut_devices, deliver
from hyperprune.store.folder import WEIGHTS, restore_weights, save_model
from hyperprune.store.structures import read_structures
from hyperprune.structure import trace
from hyperprune.structure.copying import duplicate
from hyperprune.tasks.classify import score
from hyperprune.tasks.compensate import compensate
from hyperprune.tasks.refit import examples_for, refit
from hyperprune.tasks.statistics import recalibrate

log = logging.getLogger("hyperprune")
_CHECKED_EXAMPLES, _COMPENSATION_BATCHES = 8, 20


def export(context: Context) -> None:
    if "space" in context.settings:
        from hyperprune.stages.operations import export_operations

        export_operations(context)
    elif "widths" in context.settings:
        from hyperprune.stages.widths import export_widths

        export_widths(context)
    else:
        _export_channels(context)


def _export_channels(context: Context) -> None:
    dense, data = context.model("model"), context.data
    space = trace(dense.net, dense.normalise(dense.example()), context.settings["exclude"])
    if (trained := context.input("search") / WEIGHTS).exists():
        restore_weights(space.model, trained)
    shared, *devices = read_structures(context.input("search"))
    structure = shared.structure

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
    if context.settings["compensate"]:
        mended = models["compensated"] = duplicate(models["plain"])
        compensate(dense.net, mended.net, cut, batches(_COMPENSATION_BATCHES), partial(_run, dense))
        refitted = models["refitted"] = duplicate(mended).eval()
        count = min(examples_for(dense, partial(dense, dense.example(1))), data.info.counts["train"])
        inputs = next(data.feed(count, context.seed, "refit")).inputs
        refit(dense.net, refitted.net, cut, partial(dense, inputs), partial(refitted, inputs))
    for kind, model in models.items():
        if kind != "refitted":  # that one has its statistics already
            recalibrate(model, batches(context.settings["recalibrate"]), partial(_run, model))

    save_model(_best(models, context), context.output)
    if "video" in card.options:
        from hyperprune.models.video import idle_shifts

        if idle := idle_shifts(models["plain"].net):
            log.warning("no moving channel is left in these shifts: %s", ", ".join(idle))


def _run(model: Classifier, batch: Batch) -> Tensor:
    return model(batch.inputs)


def _best(models: dict[str, Classifier], context: Context) -> Classifier:
    """The best by validation top-1, then loss; without a validation split, the last."""
    if not context.data.info.counts["val"]:
        return list(models.values())[-1]
    scores = {
        kind: averaged(score(model.eval(), context.batches("val")), context.replica)
        for kind, model in models.items()
    }
    best = min(scores, key=lambda kind: (-scores[kind]["top1"], scores[kind]["loss"]))
    context.record({f"{kind}_val_top1": each["top1"] for kind, each in scores.items()})
    shown = ", ".join(f"{kind} {each['top1']:.2f}" for kind, each in scores.items())
    choice = f"; keeping the {best} one" if len(models) > 1 else ""
    log.info("validation top-1 straight after the cut: %s%s", shown, choice)
    return models[best]

"""`prepare`'s check, on real data, that trained weights are fed and read as they were in training."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.config.data import SPATIAL
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.given.answers import check_answers
from hyperprune.given.model_source import ModelSource
from hyperprune.given.sample import FEW, SURE, Feeding, Sample, classes_setting, drawn, listed
from hyperprune.given.segmenter import check_masks
from hyperprune.models.feeding import is_colour, usual_normalisations
from hyperprune.models.model import Model
from hyperprune.models.widths import head_of

log = logging.getLogger("hyperprune")
_LEAST, _MOST, _VALUES = 64, 512, 2**24  # a sample has this many examples, and within those, values
_PIXELS, _FEWEST = 2**20, 4  # of a sample with masks or boxes; pictures
_PROBE_GAIN = 0.1  # as a share of the examples; training makes up for less
# Of `Sample.surprise`, which is log 2 at best: the most that suits, and more than other pictures would add.
_SUITS, _CLEAR = 0.9, 0.4
_UNBEATEN = ", and no usual normalisation is clearly better"


def _usual(default: Feeding, info: DataInfo, bgr: bool | None) -> Iterator[Feeding]:
    channels, transform = len(default.mean), None if default.transform_input is None else False
    for reverse in [bool(bgr)] if bgr is not None or not is_colour(info) else [False, True]:
        for name, mean, std in usual_normalisations(info):
            if len(mean) in (1, channels):
                mean, std = (values * (channels // len(values)) for values in (mean, std))
                yield Feeding(name + " in BGR order" * reverse, mean, std, reverse, transform)


def _rivals(default: Feeding, origin: ModelSource, info: DataInfo) -> list[Feeding]:
    """The other feedings that the settings and the weights leave open."""
    rivals = [] if origin.fed_as_known else list(_usual(default, info, origin.config.bgr))
    if origin.config.transform_input is not None:
        rivals = [replace(each, transform_input=default.transform_input) for each in rivals]
    elif default.transform_input is not None and origin.from_file:
        other = not default.transform_input
        rivals.insert(0, replace(default, name=f"transform_input={other}", transform_input=other))
    distinct = {each.settings(): each for each in reversed([default, *rivals])}
    return [each for each in rivals if distinct[each.settings()] is each]


def check_conventions(
    model: Model, origin: ModelSource, folder: Path, reads_head: bool, trains: bool
) -> None:
    """Say how the network is fed, and stop if it is not finite or the data contradicts that or its classes.

    `reads_head` says whether the given head is used, and `trains` whether pretraining follows.
    """
    card, info = model.card, DataInfo.load(folder)
    if (video := "video" in card.options) and not trains:
        from hyperprune.given.video_source import VideoModelSource

        assert isinstance(origin, VideoModelSource)
        origin.require_own_network()
    default = Feeding(origin.fed_by, card.mean, card.std, card.bgr, card.options.get("transform_input"))
    judged = origin.trained and (info.labelled or info.imitates) and "space" not in card.options
    rivals, scored = _rivals(default, origin, info) if judged else [], info.task == "classification"
    answers = judged and reads_head and not info.imitates and not card.detects
    unnamed = answers and origin.config.head == "auto" and not origin.named
    # With data.mean and data.std the user vouches for a file's weights, and training mends others' head.
    doubted = not origin.fed_as_known if origin.from_file else unnamed and not trains
    doubted &= origin.config.head == "auto"
    most = min(max(_VALUES // math.prod(info.shape), _LEAST), _MOST) if rivals or unnamed else FEW
    if info.task in SPATIAL:  # each picture holds many labels, and costs far more
        most = min(max(_PIXELS // math.prod(info.shape[1:]), _FEWEST), FEW)
    sample = Sample(model, *drawn(folder, info, most))
    if not (logits := sample.logits(default)).isfinite().all():
        raise InputError(
            f"{origin.place}: the network's outputs on the data are not finite. Its weights are damaged, or "
            "their training diverged. Give an earlier checkpoint, or correct the model's code."
        )
    evidence = ""
    if sample.labels.ndim > 1 and answers and (rivals or unnamed):
        check = check_masks if info.task == "segmentation" else check_answers
        evidence = check(sample, info, [default, *rivals], origin.place, unnamed, doubted)
    elif not scored:
        evidence = _check_statistics(sample, default, rivals, origin.place)
    elif reads_head and (rivals or unnamed):
        mended = video and trains  # a video network mostly starts from one for other classes
        evidence = _check_head(
            sample, [default, *rivals], logits, origin.place, unnamed, doubted and not mended
        )
        if doubted and mended and sample.near_chance(logits.argmax(1)):
            log.warning(
                "the weights' head scores near chance. If it is for other classes, set model.head=new"
            )
    elif rivals:
        evidence = _check_backbone(sample, default, rivals, origin.place)
    if card.detects:
        evidence += origin.check_detections(model, folder, reads_head, trains)
    more = ", in BGR order" * card.bgr + ", with transform_input" * bool(default.transform_input)
    log.info(
        "Normalisation: mean %s, std %s%s (%s).%s",
        *(listed(card.mean, True), listed(card.std, True), more, default.name, evidence),
    )


def _check_head(
    sample: Sample, feedings: list[Feeding], logits: Tensor, place: str, unnamed: bool, doubted: bool
) -> str:
    """The first of `feedings` is the one taken, and gave these `logits`."""
    size, own, classes = len(logits), sample.top1(logits.argmax(1)), sample.model.card.classes
    beatable = int((logits.argmax(1) != sample.labels).sum()) > SURE**2
    answers = [logits, *(sample.logits(each).nan_to_num(0, 0, 0) for each in feedings[1:] if beatable)]
    guesses, orders = [each.argmax(1) for each in answers], None
    if unnamed:
        # Among many wrong feedings, one may well send the classes to different wrong outputs.
        pairs = [sample.reordered(each, 0.85 if i else 0.5) for i, each in enumerate(guesses)]
        found, read = zip(*pairs, strict=True)
        if sample.beats(max(read, key=sample.top1), max(guesses, key=sample.top1)):
            guesses, orders = list(read), found

    def misfit(i: int) -> float:
        """Easy data is classified as well under several feedings, of which only one was used in training."""
        scores = answers[i][:, torch.tensor(orders[i]).argsort()] if orders else answers[i]
        return sample.surprise(feedings[i]) or float(F.cross_entropy(scores, sample.labels))

    top = max(guesses, key=sample.top1)
    better = [
        i
        for i, each in enumerate(guesses)
        if sample.beats(each, guesses[0]) and not (sample.beats(top, each) or sample.near_chance(each))
    ]
    chosen, fixes = min(better, key=misfit, default=0), {}
    if chosen:
        cause = f"another normalisation ({feedings[chosen].name}) than the one taken ({feedings[0].name})"
        fixes[cause] = feedings[chosen].settings()
    if orders:
        fixes["the classes in another order"] = classes_setting([classes[i] for i in orders[chosen]])
    if fixes:
        best = sample.top1(guesses[chosen])
        other = " (For a head of other classes altogether, set model.head=new.)" * bool(orders)
        other += " (That is still low: if they were trained with other values, give those.)" * (best < 50)
        raise InputError(
            f"{place}: the weights expect {', and '.join(fixes)}. On {size} examples they score "
            f"{best:.1f} that way, and {own:.1f} as things are.{other}\nSet {' '.join(fixes.values())}"
        )
    if doubted and all(map(sample.near_chance, guesses)):
        raise InputError(
            f"{place}: the weights' head scores near chance ({own:.1f} on {size} examples)"
            f"{' under every usual normalisation' * (len(feedings) > 1)}.\n"
            "Set data.mean and data.std to what they were trained with, or model.classes to the head's "
            "classes in its order. If it is for other classes, set model.head=new."
        )
    return f" The weights score {own:.1f} on {size} examples{_UNBEATEN * (len(feedings) > 2)}."


def _check_statistics(sample: Sample, default: Feeding, rivals: list[Feeding], place: str) -> str:
    """Without a class for each example, only the first BatchNorm can tell."""
    if not rivals:
        return ""
    if (own := sample.surprise(default)) is None:
        return " Nothing in the network can confirm that, so set data.mean and data.std if it is wrong."
    surprises = [sample.surprise(each) or math.inf for each in rivals]
    if (least := min(surprises)) < min(_SUITS, own - _CLEAR):
        best = rivals[surprises.index(least)]
        raise InputError(
            f"{place}: the weights' BatchNorm statistics suit another normalisation ({best.name}) far better "
            f"than the one taken ({default.name}).\nSet {best.settings()}, or the values of their training."
        )
    return " No usual one suits the weights' BatchNorm statistics clearly better."


def _check_backbone(sample: Sample, default: Feeding, rivals: list[Feeding], place: str) -> str:
    """Without a head to score, the features are scored by a linear probe."""
    model = sample.model
    try:
        head = model.net.get_submodule("head" if "video" in model.card.options else head_of(model))
    except InputError:
        return ""
    if sample.surprise(default) is not None:
        rivals = [min([default, *rivals], key=lambda each: sample.surprise(each) or math.inf)]
        if rivals[0] is default:
            return " Of the usual ones, it suits the weights' BatchNorm statistics best."
    own, probes = sample.probed(default, head), [(each, sample.probed(each, head)) for each in rivals]
    rival, guesses = max(probes, key=lambda pair: sample.top1(pair[1]))
    if sample.beats(guesses, own, _PROBE_GAIN):
        raise InputError(
            f"{place}: the weights expect another normalisation ({rival.name}) than the one taken "
            f"({default.name}). On {len(own)} examples a linear probe of their features scores "
            f"{sample.top1(guesses):.1f} that way, and {sample.top1(own):.1f} as things are.\n"
            f"Set {rival.settings()}"
        )
    return f" A linear probe scores {sample.top1(own):.1f} on {len(own)} examples{_UNBEATEN}."

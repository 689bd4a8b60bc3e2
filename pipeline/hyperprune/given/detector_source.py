"""torchvision's detectors, by name or from the user's function, fitted to the data."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from hyperprune.config.data import MAX_SIDE, DataConfig
from hyperprune.config.model import ModelConfig, short_name
from hyperprune.config.paths import split_function
from hyperprune.data import DataInfo
from hyperprune.data.framing import Size
from hyperprune.errors import InputError, suggest
from hyperprune.given.detector import box_limit, check_classes
from hyperprune.given.model_source import Cuts, ModelSource
from hyperprune.models.assembly import adapted
from hyperprune.models.detection.adapters import head_classes, head_keys, kind_of, with_classes
from hyperprune.models.detection.kinds import Kind
from hyperprune.models.detection.published import (
    DETECTORS,
    coco_classes,
    is_detector,
    norm_options,
    with_present_keys,
)
from hyperprune.models.heads import rows_for
from hyperprune.models.model import Model, load_state
from hyperprune.models.trained import loaded_by, looks_untrained
from hyperprune.models.weights import Weights, check_values
from hyperprune.models.zoo import PretrainedConfig, build_network
from hyperprune.store.folder import apply_cuts
from hyperprune.structure.tracing import copy_of

log = logging.getLogger("hyperprune")
_SAME_SCALE = 1.25  # a factor that scale jitter covers


class DetectorSource(ModelSource):
    def __init__(self, config: ModelConfig) -> None:
        self._own = bool(split_function(config.name))
        if not (self._own or is_detector(config.name)):
            names = [f"torchvision:{each}" for each in DETECTORS]
            raise InputError(
                f"model.name: {config.name} is none of the detectors that can be pruned. "
                f"{suggest(config.name, names)}\nThose are fcos, {', '.join(names)}, and FILE.py:function."
            )
        super().__init__(config)
        if self.earlier is None and not self._own:
            self.options = norm_options(config.name, self.weights, not self.from_file)
        # These follow once the data has told its classes, for which alone a function may work.
        self._bare: Any = None  # as its builder gives it
        self._kind: Kind | None = None
        self._loads: Weights = {}  # those that the function loads itself
        self._whole: tuple[nn.Module, list[int]] | None = None  # with the given head; each class's row in it

    def _look(self, info: DataInfo) -> None:
        if self._bare is not None:
            return
        self.options = self.options | {"task": info.task} | ({} if self._own else box_limit(info))
        build = partial(build_network, self.config.name, len(info.classes), self.options)
        self._bare = copy_of(build())  # the function may return one network each time
        self._kind = kind_of(self._bare)
        self.options |= {} if self._kind else box_limit(info)
        if self._kind and self._own:
            self._loads = loaded_by(build, _idle_norms(self._bare.state_dict()))
        if self._kind and self.earlier is None:
            mean, std = self._bare.transform.image_mean, self._bare.transform.image_std
            self.pretrained = PretrainedConfig((0, 0), [*map(float, mean)], [*map(float, std)])

    def size_for(self, info: DataInfo) -> Size | None:
        """Trained weights get pictures of the size that the network's own transform would give them."""
        self._look(info)
        if self.earlier or not self._kind:
            return None
        return (
            self._own_size(info) if self.weights or self._loads or self._bare.transform.fixed_size else None
        )

    def _own_size(self, info: DataInfo) -> Size:
        transform, (height, width) = self._bare.transform, info.native_size or info.shape[1:]
        if transform.fixed_size:
            return transform.fixed_size[1], transform.fixed_size[0]
        longest = min(transform.max_size, MAX_SIDE)
        scale = min(transform.min_size[-1] / min(height, width), longest / max(height, width))
        return int(height * scale + 1e-6), int(width * scale + 1e-6)

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        self._look(info)
        fitted = super().fit(info, data)
        if self._kind and self._own and self.earlier is None and not (data.mean or data.std):
            self.fed_by, self.fed_as_known = "the detector's image_mean and image_std", True
        return fitted

    def _network(self, classes: list[str], options: dict[str, Any]) -> tuple[nn.Module, Weights, Cuts]:
        if (kind := self._kind) is None:
            return super()._network(classes, options)
        bare, own = self._bare, self._loads
        head = head_keys(bare, kind)

        def cuts(net: nn.Module) -> Cuts:
            resized = deepcopy(self.earlier.cuts) if self.earlier else []
            for key, tensor in (each for cut in resized for each in cut.get("tensors", {}).items()):
                if key in head:
                    tensor["dense"][0] = tensor["shape"][0] = len(net.get_parameter(key))
            return resized

        def network(count: int, new: bool = False) -> nn.Module:
            net = adapted(copy_of(bare), count, options | {"new_head": new})
            try:
                return apply_cuts(net, cuts(net))
            except InputError as error:
                raise InputError(f"{self.place}: {error}") from None

        count, weights = head_classes(bare, kind, self.weights), own
        whole = network(count)
        if self.weights:
            self.weights = with_present_keys(self.weights, whole)
            weights = self._matched(whole, partial(network, count + 1))
        elif own:
            log.info("%s loads weights of its own, so it counts as trained", short_name(self.config.name))
        load_state(whole, weights, strict=False)
        rows = self._head_rows(kind, classes, count if next(iter(head)) in weights else 0)
        self._whole = (whole, rows) if rows else None
        weights = with_classes(bare, kind, weights, rows) if rows else _without(weights, head.__contains__)
        options["new_head"] = not rows
        self.loaded = [key for key in own if rows or key not in head]
        idle = _idle_norms(weights)
        self.trained = bool(weights) and not looks_untrained(_without(weights, lambda k: k.startswith(idle)))
        load_state(net := network(len(classes), not rows), weights, strict=False)
        check_values(net.state_dict(), net, self.place)
        return net, weights, cuts(net)

    def _head_rows(self, kind: Kind, classes: list[str], count: int) -> list[int] | None:
        """Where the given head, of `count` classes, has the data's. None if it is to be new."""
        names = self.named
        spare = not kind.background  # torchvision's recipes leave the first class of such a head unused
        like_coco = count == len(coco_classes()) - kind.background > len(classes) + spare
        if names is None and (like_coco or self.config.weights == "pretrained"):
            names = coco_classes()
        if names is not None:
            names = names[1:] if kind.background and len(names) == count + 1 else names
            names = ["", *names] if spare and len(names) == count - 1 else names
            if len(names) != count:
                raise InputError(
                    f"model.classes: names {len(names)} classes, and the weights have no head of that size. "
                    "Name each of the head's classes, or remove the setting."
                )
        if not count or self.config.head == "new":
            return None
        if names is not None:
            return rows_for(names, classes) if names == classes else self._rows_among(names, classes)
        if count - len(classes) in (0, spare):
            return list(range(count - len(classes), count))
        log.warning("the weights' head has another size, so it is replaced by a new one")
        return None

    def check_detections(self, model: Model, folder: Path, reads_head: bool, trains: bool) -> str:
        if self._kind is None:
            return super().check_detections(model, folder, reads_head, trains)
        if self.earlier is None and self.trained:
            self._check_scale(DataInfo.load(folder), trains)
        if not (self._whole and self._head_in_doubt):
            return ""
        net, rows = self._whole
        card = replace(model.card, classes=[""] * head_classes(net, self._kind))
        return check_classes(Model(net, card), rows, folder, self.place, trains)

    def _check_scale(self, info: DataInfo, trains: bool) -> None:
        size, own = info.shape[1:], self._own_size(info)
        if all(1 / _SAME_SCALE < ours / theirs < _SAME_SCALE for ours, theirs in zip(size, own, strict=True)):
            return
        cause = f"the detector's own transform would scale these pictures to {own[0]}×{own[1]}"
        if not trains and (self._own or not self.from_file):
            raise InputError(
                f"data.image_size: is {size[0]}×{size[1]}, but {cause}, where its weights know the objects' "
                f"sizes.\nSet data.image_size=[{own[0]},{own[1]}], or set pretrain.epochs to train it at "
                f"this size{', or give it the min_size and max_size of its training' * self._own}."
            )
        log.info("The network sees %d×%d (data.image_size); %s.", *size, cause)


def _without(weights: Weights, unwanted: Callable[[str], bool]) -> Weights:
    return {key: value for key, value in weights.items() if not unwanted(key)}


def _idle_norms(weights: Weights) -> tuple[str, ...]:
    """The prefixes of frozen BatchNorm that was never given statistics. It says nothing about training."""
    layers = [key.removesuffix("running_var") for key in weights if key.endswith(".running_var")]
    frozen = [layer for layer in layers if f"{layer}num_batches_tracked" not in weights]
    return tuple(layer for layer in frozen if weights[f"{layer}running_var"].eq(1).all())

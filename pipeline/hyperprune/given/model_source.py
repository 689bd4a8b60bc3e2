"""The network that a run starts from: `model.name` and `model.weights`, fitted to the data."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperprune.config.data import SPATIAL, DataConfig
from hyperprune.config.model import BUILT_IN_MODELS, ModelConfig, short_name
from hyperprune.config.paths import is_model_folder, split_function
from hyperprune.data import DataInfo
from hyperprune.data.framing import Size
from hyperprune.data.geometry import Intake
from hyperprune.errors import InputError, gist, some
from hyperprune.given.detector import check_classes
from hyperprune.given.outputs import OUTPUT_CHECKS, outputs_of
from hyperprune.models.assembly import around
from hyperprune.models.feeding import (
    failure_on,
    input_channels,
    is_colour,
    unset_normalisation,
)
from hyperprune.models.fitting import Fitter
from hyperprune.models.heads import Axes, class_axes, head_size, resized, rows_for, with_rows
from hyperprune.models.model import Card, Model, as_in_training, energy, load_state
from hyperprune.models.trained import loaded_by, looks_untrained, redraw
from hyperprune.models.units import in_other_units, with_units
from hyperprune.models.weights import Weights, check_values, read_weights, take_weights
from hyperprune.models.zoo import (
    IMAGENET,
    TRANSFORMING,
    PretrainedConfig,
    build_network,
    options_for,
    pretrained_config,
    published_weights,
)
from hyperprune.store.cards import read_card
from hyperprune.store.folder import WEIGHTS, apply_cuts
from hyperprune.store.norms import read_norms
from hyperprune.store.tensors import stored_weights
from hyperprune.structure.copying import duplicate
from hyperprune.structure.tracing import copy_of

log = logging.getLogger("hyperprune")
Cuts = list[dict[str, Any]]


class InputSizeError(InputError):
    """The network does not run on images of this shape."""


class ModelSource:
    def __init__(self, config: ModelConfig, searched: dict[str, Any] | None = None) -> None:
        """`searched` is the builder's options, where the model is a space."""
        self.config, self.searched = config, searched
        self.weights: Weights = {}
        self.narrow: dict[float, Weights] = {}  # the norm layers of a slimmable network's other widths
        self.options: dict[str, Any] = {}
        self.pretrained = PretrainedConfig((0, 0))
        self.earlier: Card | None = None  # when the weights are one of our model folders
        # `fit` finds these out.
        self.loaded: list[str] = []  # the keys that the user's function fills with trained weights
        self.trained = False
        self._axes: Callable[[], Axes] = dict  # of the head's tensors
        self._word = "classes"  # for what the head's outputs are
        self.fed_by, self.fed_as_known = "", False  # where the normalisation comes from; whether it is sure
        if config.weights == "pretrained":
            self.weights, self.pretrained = published_weights(self.publisher)
        elif config.weights is not None:
            path = Path(config.weights)
            folder = path if path.is_dir() else path.parent
            if is_model_folder(path):
                self.earlier = card = read_card(folder)
                self.weights, self.narrow = stored_weights(folder / WEIGHTS), read_norms(folder)
                self.options, self.pretrained = card.options, PretrainedConfig((0, 0), card.mean, card.std)
            else:
                self.weights, self.pretrained = read_weights(path), pretrained_config(self.publisher)
        if self.earlier is None:
            self.options = options_for(config.name, self.weights)
        if config.transform_input is not None and config.name not in TRANSFORMING:
            raise InputError(f"model.transform_input: is for {' and '.join(TRANSFORMING)} only. Remove it.")

    @property
    def publisher(self) -> str:
        """The network whose published weights `pretrained` means."""
        return self.config.name

    @property
    def from_file(self) -> bool:
        """Whether the weights, if any, come without a word on how they were trained."""
        return self.earlier is None and self.config.weights != "pretrained"

    @property
    def named(self) -> list[str] | None:
        """The given head's classes, where they are known."""
        by_name = self.earlier is not None and self.config.head != "keep"
        return self.config.classes or (self.earlier.classes if self.earlier and by_name else None)

    @property
    def place(self) -> str:
        key, value = ("weights", self.config.weights) if self.config.weights else ("name", self.config.name)
        return f"model.{key}: {value}"

    def intake(self) -> Intake:
        if self.earlier is not None:
            *_, height, width = 1, *self.earlier.input_shape
            return Intake((height, width), True, trained_with=self.earlier.preprocess)
        side = self.options.get("image_size")
        size = (side, side) if side else pretrained_config(self.config.name).size
        return Intake(size, bool(side), self.pretrained.transform)

    def size_for(self, info: DataInfo) -> Size | None:
        """The input's size where none is set, if the network can tell that only from the stored data."""
        return None

    def trial(self, labelled: bool, task: str) -> Callable[[tuple[int, ...], int], str | None] | None:
        """For `Intake.failure`, where the network is the user's own."""

        def failure(shape: tuple[int, ...], outputs: int) -> str | None:
            def build() -> nn.Module:
                count = outputs if labelled else len(self._own_classes({}))
                return build_network(self.config.name, count, {})

            return failure_on(build, shape, logits=task != "imitation")

        return failure if split_function(self.config.name) else None

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        """The classifier, proved to run on this data, and those of the given weights that it takes."""
        options, channels = self._options(data), input_channels(info)
        if self.config.name in BUILT_IN_MODELS or self.searched:  # the user's own supernet has no options
            kernels = [w.shape[1] for w in self.weights.values() if torch.is_tensor(w) and w.ndim == 4]
            stem = options.get("channels", 3 if 3 in kernels else 1)
            channels = [count for count in channels if count == stem] or channels[:1]
            options = {"channels": channels[0], **(self.searched or {"norm": self.config.norm})}
        elif "channels" in options:
            channels = [options["channels"]]
        if info.task in SPATIAL:
            options = options | {"task": info.task}
        self._suit_head(info)
        if info.imitates:
            info = replace(info, classes=self._own_classes(options))
        net, weights, cuts = self._network(info.classes, options)
        card = replace(self._card(info, options, cuts), outputs={} if info.task == "imitation" else None)
        card = self._described(self._taking(net, card, channels))
        mean, std = self._normalisation(info, data, len(card.mean))
        model = Model(net, replace(card, mean=mean, std=std))
        card, weights = with_units(model, weights, self._axes, info.units, self.earlier)
        return Model(net, _trainable(net, card)).eval(), weights

    def check_detections(self, model: Model, folder: Path, reads_head: bool, trains: bool) -> str:
        """Stop if a detector's boxes on the data in `folder` show it to be misread. Returns the evidence."""
        if not (reads_head and self._head_in_doubt) or self.named:
            return ""
        return check_classes(model, list(range(len(model.card.classes))), folder, self.place, trains)

    @property
    def _head_in_doubt(self) -> bool:
        return self.trained and self.from_file and self.config.head == "auto"

    @property
    def _taught(self) -> str | None:
        """The task that the given head is known to be for."""
        return self.earlier.task if self.earlier and not self.earlier.outputs else None

    def _suit_head(self, info: DataInfo) -> None:
        self._word = info.named
        if self.config.head != "auto":
            return
        if self._taught not in (None, info.head) and info.head:
            if info.imitates:
                raise InputError(
                    f"{self.place}: is for {self._taught}, so it has no classes to agree on. "
                    "To prune it without labels, set task=imitation."
                )
            log.info("the given head is for %s, so it is replaced", self._taught)
        elif other := in_other_units(self.earlier, self.named, info.classes, info.units):
            log.info("the given head has %r in other units, so it is replaced (model.head)", other[0])
        else:
            return
        self.config = replace(self.config, head="new")

    def _own_classes(self, options: dict[str, Any]) -> list[str]:
        """Those of the given head, where no labels name any. Empty if the builder is to decide."""
        if known := self.named or self.pretrained.classes or (self.earlier and self.earlier.classes):
            return known
        build, key = partial(build_network, self.config.name, options=options), self.config.weights_key
        size = head_size(self.weights, build, self.place, key) if self.weights else 0
        return [str(index) for index in range(size)]

    def _options(self, data: DataConfig) -> dict[str, Any]:
        given = self.config.transform_input
        if given is None and self.from_file and "transform_input" in self.options and data.mean:
            given = data.mean == IMAGENET[0]  # the transform undoes that normalisation, and no other
        return self.options | ({} if given is None else {"transform_input": given})

    def _card(self, info: DataInfo, options: dict[str, Any], cuts: Cuts) -> Card:
        """Without its normalisation."""
        bgr = bool(self.earlier and self.earlier.bgr) if self.config.bgr is None else self.config.bgr
        if self.config.bgr and not is_colour(info):
            raise InputError("model.bgr: is for colour images, and these are none. Remove it.")
        name = short_name(self.config.name)
        card = Card(name, options, info.classes, list(info.shape), [], [], info.preprocess, cuts, bgr=bgr)
        return replace(card, task=info.head or card.task)

    def _network(self, classes: list[str], options: dict[str, Any]) -> tuple[nn.Module, Weights, Cuts]:
        """The network for `classes` with the trained weights in it, those weights, and its cuts."""
        config, earlier = self.config, self.earlier

        def dense(count: int, copied: bool = bool(split_function(config.name))) -> nn.Module:
            """The user's function may return one network each time."""
            build = partial(build_network, config.name, count, options)
            return around(lambda: copy_of(build()) if copied else build(), count, options)

        self._axes = axes = cache(lambda: self._head_axes(dense, len(classes)))

        def cuts(count: int) -> Cuts:
            if not (earlier and earlier.cuts):
                return []
            return earlier.cuts if count == len(earlier.classes) else resized(earlier.cuts, axes(), count)

        def cut(net: nn.Module, count: int) -> nn.Module:
            try:
                return apply_cuts(net, cuts(count))
            except InputError as error:
                raise InputError(f"{self.place}: {error}") from None

        own = {}
        if split_function(config.name):
            own = loaded_by(lambda: dense(len(classes), False), "inputs." if "video" in options else ())
        rows = self._rows(classes)
        count = len(self.named or ()) if rows else len(classes)
        weights = own
        if self.weights:
            weights = self._matched(cut(dense(count), count), lambda: cut(dense(count + 1), count + 1))
        elif own:
            log.info("%s loads weights of its own, so it counts as trained", short_name(config.name))
        if config.classes and not (
            axes() and all(key in weights and weights[key].shape[i[0]] == count for key, i in axes().items())
        ):
            raise InputError(
                f"model.classes: names {count} classes, and the weights have no head of that size. "
                "Name each of the head's outputs, or remove the setting."
            )
        if config.head == "new" or (self.named and not rows and self.named != classes):
            weights = {key: value for key, value in weights.items() if key not in axes()}
        elif rows and len(rows) < count and any(len(each) > 1 for each in axes().values()):
            log.info("the head mixes its classes, so none can be dropped, and it is new")
            weights = {key: value for key, value in weights.items() if key not in axes()}
        elif rows:
            weights = with_rows(weights, axes(), rows)
        self.loaded, self.trained = list(own), bool(weights) and not looks_untrained(weights)
        net = dense(len(classes))
        if replaced := own.keys() - weights.keys():
            redraw(net, replaced)
        load_state(cut(net, len(classes)), weights, strict=False)
        if split_function(config.name):
            check_values(net.state_dict(), net, self.place)
        return net, weights, cuts(len(classes))

    def _head_axes(self, dense: Callable[[int], nn.Module], count: int) -> Axes:
        return class_axes(dense, count)

    def _rows(self, classes: list[str]) -> list[int] | None:
        """Where the given head has the data's classes, if it has them all, and in other places."""
        known = self.named
        if known is None or known == classes or self.config.head == "new":
            return None
        return self._rows_among(known, classes)

    def _rows_among(self, known: list[str], classes: list[str]) -> list[int] | None:
        if rows := rows_for(known, classes):
            log.info(
                "the head's %s are matched to the data's by name: %d of %d", self._word, len(rows), len(known)
            )
            return rows
        unknown = [name for name in classes if known.count(name) != 1]
        if self.config.classes:
            raise InputError(
                f"model.classes: lacks or repeats these classes of the data:\n{some(unknown)}\n"
                "Name them as the data does, or remove the setting and set model.head=new."
            )
        log.info(
            "the weights' head does not know the data's %s (%s), so it is new%s",
            self._word,
            ", ".join([*unknown[:3], *["..."] * (len(unknown) > 3)]),
            "; if they were only renamed, set model.head=keep" * (len(known) == len(classes)),
        )
        return None

    def _matched(self, net: nn.Module, wider: Callable[[], nn.Module]) -> Weights:
        source, key = str(self.config.weights), self.config.weights_key
        weights, narrow = take_weights(self.weights, Fitter(net, wider), source, key)
        self.narrow = self.narrow or narrow
        return weights

    def _described(self, model: Model) -> Card:
        """Its card, with what it returns."""
        card = model.card
        if card.task in OUTPUT_CHECKS:
            return OUTPUT_CHECKS[card.task](model)
        if card.outputs is not None:
            return replace(card, outputs=outputs_of(model))
        with torch.no_grad():
            shape = list(model(model.example()).shape)
        if not card.classes:
            if not (split_function(card.name) and len(shape) == 2 and shape[1] > 1):
                raise InputError(
                    f"{self.place}: has no head that gives one logit for each class, and without labels none "
                    "can be learnt. To prune the model as it is, set task=imitation."
                )
            card = replace(card, classes=[str(index) for index in range(shape[1])])
        if shape != [2, len(card.classes)]:
            use = " Have the function use num_classes." if split_function(card.name) else ""
            raise InputError(
                f"model.name: {card.name} returns shape {shape} for 2 images of {len(card.classes)} "
                f"{self._word}, not one logit for each.{use}"
            )
        return card

    def _taking(self, net: nn.Module, card: Card, candidates: list[int]) -> Model:
        """With the first of the `candidates` for its input channels that the network takes."""
        for count in candidates:
            model = Model(net, replace(card, mean=[0.0] * count, std=[1.0] * count)).eval()
            try:
                with torch.no_grad():
                    model(model.example())
            except Exception as error:
                failure = gist(error)
            else:
                return model
        raise InputSizeError(
            f"model.name: {card.name} fails on {'×'.join(map(str, card.input_shape))} input ({failure}).\n"
            "Set data.image_size to the size that it takes."
            + " If the data are arrays of another kind, set data.arrays=as_is."
            * bool(split_function(card.name) and card.task not in SPATIAL)
        )

    def _normalisation(
        self, info: DataInfo, data: DataConfig, channels: int
    ) -> tuple[list[float], list[float]]:
        unset, mean, std = unset_normalisation(info, data, bool(split_function(self.config.name)))
        mean, std = data.mean or self.pretrained.mean or mean, data.std or self.pretrained.std or std
        published = (
            "the model folder's"
            if self.earlier or not (self.from_file or self.config.weights == "pretrained")
            else f"that of {short_name(self.publisher)}'s published weights"
        )
        unset = published if self.pretrained.mean else unset
        given = [f"data.{key}" for key in ("mean", "std") if getattr(data, key)]
        self.fed_by = " and ".join([*given, unset][:2]) if given else unset
        self.fed_as_known = len(given) == 2 or (not self.from_file and self.pretrained.mean is not None)
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise InputError(
                    f"data.{key}: has {len(values)} values for {channels} channels. Give {channels}."
                )
        return list(mean) * (channels // len(mean)), list(std) * (channels // len(std))


def _trainable(net: nn.Module, card: Card) -> Card:
    """With the fastest way in which a training pass works. It is an error if none does."""
    for overwrites, channels_last in product((False, True), (True, False)):
        model = Model(duplicate(net), replace(card, channels_last=channels_last, overwrites=overwrites))
        model.place(torch.device("cpu")).train()
        try:
            loss = energy(model(as_in_training(model.example())))
            if loss.requires_grad:
                loss.backward()
        except Exception as error:
            failure = gist(error)
        else:
            return model.card
    raise InputSizeError(f"model.name: {card.name} fails in training mode ({failure}). Check its code.")

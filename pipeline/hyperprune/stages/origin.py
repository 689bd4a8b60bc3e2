"""The network that a run starts from: `model.name` and `model.weights`, fitted to the data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperprune.config.data import DataConfig
from hyperprune.config.model import BUILT_IN_MODELS, SPACE_NAMES, ModelConfig, short_name
from hyperprune.config.paths import split_function
from hyperprune.data import DataInfo
from hyperprune.errors import InputError, gist
from hyperprune.models.assembly import around
from hyperprune.models.checkpoints import backbone_of
from hyperprune.models.classifier import Card, Classifier
from hyperprune.models.weights import Weights, match_weights, read_weights
from hyperprune.models.zoo import Habits, build_network, habits_of, published_weights
from hyperprune.store.folder import CARD, WEIGHTS, apply_cuts, read_card
from hyperprune.store.norms import read_norms
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")


class InputSizeError(InputError):
    """The network does not run on images of this shape."""


class Origin:
    def __init__(self, config: ModelConfig, searched: dict[str, Any] | None = None) -> None:
        """`searched` is the builder's options, where the model is a space."""
        self.config, self.searched = config, searched
        self.weights: Weights = {}
        self.narrow: dict[float, Weights] = {}  # the norm layers of a slimmable network's other widths
        self.options: dict[str, Any] = {}
        self.habits = Habits(0)
        self.earlier: Card | None = None  # when the weights are one of our model folders
        if config.weights == "pretrained":
            self.weights, self.options, self.habits = published_weights(config.name)
        elif config.weights is not None:
            path = Path(config.weights)
            folder = path if path.is_dir() else path.parent
            self.habits = habits_of(config.name)
            if path.is_dir() or (path.name == WEIGHTS and (folder / CARD).exists()):
                self.earlier = card = read_card(folder)
                self.narrow = read_norms(folder)
                self.options, self.habits = card.options, Habits(0, card.mean, card.std)
            self.weights = read_weights(path / WEIGHTS if path.is_dir() else path)

    def input_size(self) -> tuple[int, bool]:
        """The side that the network was made for, and whether it should get no other."""
        if self.earlier is not None and self.earlier.input_shape[1] == self.earlier.input_shape[2]:
            return self.earlier.input_shape[1], True
        return habits_of(self.config.name).size, False

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Classifier, Weights]:
        """The classifier, proved to run on this data, and those of the given weights that it takes."""
        # Grey images are repeated for a network that needs colour.
        options, channels = self.options, [1, 3] if info.shape[0] == 1 else [info.shape[0]]
        if self.config.name in BUILT_IN_MODELS or self.searched:
            stem = next((w.shape[1] for w in self.weights.values() if w.ndim == 4), None)
            channels = [count for count in channels if count == stem] or channels[:1]
            options = {"channels": channels[0], **(self.searched or {"norm": self.config.norm})}
        elif self.config.name in SPACE_NAMES:
            channels = [options["channels"]]
        net = self._build(len(info.classes), options)
        weights = {}
        if self.weights:
            weights = match_weights(
                self.weights,
                net,
                lambda: self._build(len(info.classes) + 1, options),
                str(self.config.weights),
            )
            net.load_state_dict(weights, strict=False)
            if self.earlier is None and (backbone := backbone_of(self.weights, net)):
                self.narrow = backbone.narrow
        known = self.earlier.classes if self.earlier else info.classes
        if len(known) == len(info.classes) and known != info.classes:
            log.warning("the weights were trained on classes with other names; they are matched by position")
        name, cuts = short_name(self.config.name), self.earlier.cuts if self.earlier else []
        card = Card(name, options, info.classes, list(info.shape), [], [], info.preprocess, cuts)
        count = self._input_channels(net, card, channels)
        mean, std = self._normalisation(info, data, count)
        card = replace(card, mean=mean, std=std)
        return Classifier(net, replace(card, channels_last=_trains(net, card))).eval(), weights

    def _build(self, classes: int, options: dict[str, Any]) -> nn.Module:
        net = around(lambda: build_network(self.config.name, classes, options), classes, options)
        try:
            return apply_cuts(net, self.earlier.cuts) if self.earlier else net
        except InputError as error:
            raise InputError(f"model.weights: {self.config.weights}: {error}") from None

    def _input_channels(self, net: nn.Module, card: Card, candidates: list[int]) -> int:
        """The first of `candidates` that the network takes."""
        for count in candidates:
            model = Classifier(net, replace(card, mean=[0.0] * count, std=[1.0] * count)).eval()
            try:
                with torch.no_grad():
                    shape = list(model(model.example()).shape)
            except Exception as error:
                failure = gist(error)
                continue
            if shape != [2, len(card.classes)]:
                use = " Have the function use num_classes." if split_function(card.name) else ""
                raise InputError(
                    f"model.name: {card.name} returns shape {shape} for 2 images of {len(card.classes)} "
                    f"classes, not one logit for each.{use}"
                )
            return count
        raise InputSizeError(
            f"model.name: {card.name} fails on {'×'.join(map(str, card.input_shape))} input ({failure}).\n"
            "Set data.image_size to the size that it takes."
        )

    def _normalisation(
        self, info: DataInfo, data: DataConfig, channels: int
    ) -> tuple[list[float], list[float]]:
        mean = data.mean or self.habits.mean or info.mean
        std = data.std or self.habits.std or info.std
        if self.weights and not (data.mean or self.habits.mean):
            log.warning(
                "the weights do not say how inputs were normalised, so the training split's mean and "
                "std are used; set data.mean and data.std if they expect others"
            )
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise InputError(
                    f"data.{key}: has {len(values)} values for {channels} channels. Give {channels}."
                )
        return list(mean) * (channels // len(mean)), list(std) * (channels // len(std))


def _trains(net: nn.Module, card: Card) -> bool:
    """Whether a training pass works channels-last. It is an error if it fails in the plain layout too."""
    for channels_last in (True, False):
        model = Classifier(duplicate(net), replace(card, channels_last=channels_last))
        model.place(torch.device("cpu")).train()
        try:
            logits = model(model.example().contiguous(memory_format=torch.channels_last))
            if logits.requires_grad:
                logits.sum().backward()
        except Exception as error:
            failure = gist(error)
        else:
            return channels_last
    raise InputSizeError(f"model.name: {card.name} fails in training mode ({failure}). Check its code.")

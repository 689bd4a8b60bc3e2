"""The transformers model that a run starts from: fed as its preprocessor says, and read by its labels."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from hyperprune.config.data import DataConfig
from hyperprune.config.model import ModelConfig
from hyperprune.config.paths import is_model_folder
from hyperprune.data import DataInfo
from hyperprune.data.framing import Framing
from hyperprune.data.geometry import Intake
from hyperprune.data.naming import are_indices, candidates, places_by_name
from hyperprune.errors import InputError, some
from hyperprune.given.model_source import Cuts, ModelSource
from hyperprune.models.hf.network import PROBLEM_TYPES, labelled, labels_of, require_head, task_of
from hyperprune.models.hf.pretrained import Pretrained
from hyperprune.models.hf.processor import Feed
from hyperprune.models.model import Card, Model
from hyperprune.models.weights import Weights, check_values, read_weights
from hyperprune.models.zoo import PretrainedConfig

log = logging.getLogger("hyperprune")


class HfSource(ModelSource):
    def __init__(
        self, config: ModelConfig, data: DataConfig, classifies: bool = True, task: str | None = None
    ) -> None:
        """Unless it `classifies`, be it pictures or a `task`'s pixels, the model keeps the head it has."""
        self._own = config.weights in (None, "pretrained")
        ours = not self._own and is_model_folder(Path(str(config.weights)))
        super().__init__(config if ours else replace(config, weights=None))
        self.config, self._classifies = config, classifies
        self._feed: Feed | None = None
        self._framing: Framing | None = None
        self._headed = False  # whether the head is the one that the config's labels are of
        if self.earlier is None:
            self._read(Pretrained(config.name, classifies, task), data)
        elif "hf" not in self.options:
            raise InputError(
                f"{self.place}: is a folder of {self.earlier.name}, not of a transformers model. "
                "Give the model.name that it was made with."
            )
        self._settings = self.options["hf"]["config"]  # as given
        self._labels = labels_of(self._settings)  # as the model's owner spells them
        own = self.earlier.classes if self.earlier else self._labels if self._headed else None
        self._known = config.classes or own
        self._named = self._known

    def _read(self, saved: Pretrained, data: DataConfig) -> None:
        self.options, self._feed = saved.options, saved.feed
        if self._feed is None and not (data.size and data.mean):
            raise InputError(
                f"{saved.place}: has no preprocessor_config.json, so how it is fed is not known. Save its "
                "image processor into the folder, or set data.image_size, data.mean and data.std."
            )
        if self._feed:
            self.pretrained = PretrainedConfig((0, 0), self._feed.mean, self._feed.std)
            self._framing = self._feed.framing
        if self._framing is None:
            if not data.size:
                raise InputError(
                    f"{saved.place}: its preprocessor does not scale and crop all pictures to one size in a "
                    "way that hyperprune can follow. Set data.image_size, to which they are then scaled "
                    "whole, and data.centre_crop if only their middle is to be seen."
                )
            self._framing = Framing(data.size, data.size, "squash")
        elif data.centre_crop or data.size not in (None, self._framing.crop):
            log.info("data.image_size or data.centre_crop overrides the model's preprocessor")
        if self._own:
            self.weights, whole = saved.load()
            self._headed = whole and self._classifies
        else:  # `save_pretrained` gives some tensors other names than the network does
            given = read_weights(Path(str(self.config.weights)))
            renamed, _ = saved.load(dict(given))
            self.weights = renamed if len(renamed) == len(given) else given

    @property
    def named(self) -> list[str] | None:
        """Once it is fitted, in the data's spelling, and None if the head is taken by position."""
        return self._named

    @property
    def _taught(self) -> str | None:
        return task_of(self._settings) if self._headed else super()._taught

    @property
    def place(self) -> str:
        return f"model.name: {self.config.name}" if self._own else super().place

    def intake(self) -> Intake:
        labels = (self._known or []) if self.config.head == "auto" or self.config.classes else []
        if self._framing is None:
            return super().intake()._replace(labels=labels, strict=True)
        return Intake(self._framing.crop, True, None, self._framing.saved(3), labels, strict=True)

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        if self._headed and self.config.head == "auto":
            require_head(self._settings, info.head, self.place)
        self._suit_head(info)
        if not info.imitates:
            self._named, labels = self._read_labels(info.classes)
            saved = self.options["hf"]
            settings = labelled(saved["config"], labels) | {"problem_type": PROBLEM_TYPES.get(info.task)}
            self.options = self.options | {"hf": saved | {"config": settings}}
        return super().fit(info, data)

    def _own_classes(self, options: dict[str, Any]) -> list[str]:
        return self.named or ([] if self._own or not self._classifies else super()._own_classes(options))

    def _read_labels(self, classes: list[str]) -> tuple[list[str] | None, list[str]]:
        """The head's classes in the data's spelling, and the labels of the network that is made of it."""
        known, config = self._known, self.config
        if known is None or config.head == "new":
            return config.classes, classes
        bare = all(re.fullmatch(r"LABEL_\d+", label) for label in self._labels)
        own = None if bare or config.classes or len(known) != len(self._labels) else self._labels
        by_position = None, own or classes
        if config.head == "keep" and not config.classes and len(known) == len(classes):
            return (classes, by_position[1]) if known == classes else by_position
        if places := places_by_name(known, classes):
            spelt = dict(zip(places, classes, strict=True))
            named = [spelt.get(place, label) for place, label in enumerate(known)]
            if named == classes:
                log.info(
                    "the head's %s are matched to the data's by name, and keep the model's order", self._word
                )
            return named, [own[place] for place in places] if own else classes
        if config.classes:
            return known, classes  # which is refused
        if are_indices(classes, len(known)) or (
            known == self._labels and bare and len(known) == len(classes)
        ):
            log.info("the head is taken by position, as no names match; model.classes gives another order")
            return by_position
        self._refuse_near_misses(known, classes)
        return known, classes

    def _refuse_near_misses(self, known: list[str], classes: list[str]) -> None:
        """A head that may well be for this data is not replaced without a word from the user."""
        found = candidates(known, classes)
        if len(known) != len(classes) and 2 * sum(map(bool, found)) <= len(classes):
            return
        problems = [
            f"{name!r} could be {' or '.join(repr(known[i]) for i in places)}"
            + ", as could another class" * (len(places) == 1)
            if places
            else f"{name!r} is no label"
            for name, places in zip(classes, found, strict=True)
            if len(places) != 1 or found.count(places) > 1
        ]
        listed = ", ".join(map(repr, known[:10])) + ", ..." * (len(known) > 10)
        raise InputError(
            f"{self.place}: its labels ({listed}) do not name each class of the data:\n{some(problems)}\n"
            "Rename the classes, or set model.classes to the data's names for all the labels, in the model's "
            "order. If its head is for other classes, set model.head=new."
        )

    def _card(self, info: DataInfo, options: dict[str, Any], cuts: Cuts) -> Card:
        card = super()._card(info, options, cuts)
        return replace(card, bgr=self._feed.bgr) if self._feed and self.config.bgr is None else card

    def _matched(self, net: nn.Module, wider: Callable[[], nn.Module]) -> Weights:
        if not self._own:
            return super()._matched(net, wider)
        own = net.state_dict()
        weights = {key: value for key, value in self.weights.items() if value.shape == own[key].shape}
        check_values(weights, net, self.place)
        if self._classifies and not self._headed:
            log.info("the model is a backbone, so its head is new")
        return weights

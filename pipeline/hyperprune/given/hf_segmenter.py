"""A transformers segmenter, such as SegFormer, or its bare encoder."""

import logging
from typing import Any

from hyperprune.config.data import DataConfig
from hyperprune.config.model import ModelConfig
from hyperprune.data.geometry import Intake
from hyperprune.data.naming import places_by_name
from hyperprune.errors import InputError
from hyperprune.given.hf_source import HfSource
from hyperprune.given.segmenter_source import SegmenterSource

log = logging.getLogger("hyperprune")
_REDUCING = "do_reduce_labels", "reduce_labels"


class HfSegmenter(HfSource, SegmenterSource):
    def __init__(self, config: ModelConfig, data: DataConfig) -> None:
        super().__init__(config, data, task="segmentation")
        saved: dict[str, Any] = self.options["hf"]
        processor = saved.get("processor") or {}
        self._reduces = any(processor.get(key) for key in _REDUCING)
        if self._reduces:  # what is handed back has the masks' own numbers
            kept = {key: value for key, value in processor.items() if key not in _REDUCING}
            self.options = self.options | {"hf": saved | {"processor": kept}}

    def intake(self) -> Intake:
        """Masks fix the order of the classes. A new decoder may as well learn at the data's own size."""
        if self._framing is None:
            return super().intake()._replace(labels=())
        return Intake(self._framing.crop, self._headed or not self._own)

    def _has_one_logit(self) -> bool:
        return len(self._labels) == 1 and (self._headed or not self._own)

    def _read_labels(self, classes: list[str]) -> tuple[list[str] | None, list[str]]:
        known, config = self._known, self.config
        if len(classes) == 2 and config.head != "new" and self._has_one_logit():
            return None, self._labels
        if known and self._reduces and config.head == "auto" and not config.classes:
            if classes == [str(k + 1) for k in range(len(known))]:
                log.info("the model was trained with reduce_labels, so output k is for the mask value k + 1")
                return None, self._labels
            self._refuse_shift(known, classes)
        return super()._read_labels(classes)

    def _refuse_shift(self, known: list[str], classes: list[str]) -> None:
        """Only names can tell whether the masks have been reduced already."""
        named = places_by_name(known, classes) and not all(name.isdecimal() for name in classes)
        if len(classes) - len(known) in (0, 1) and not named:
            raise InputError(
                f"{self.place}: was trained with reduce_labels, so its output k stands for the mask value "
                f"k + 1, and 0 was unlabelled. It has {len(known)} outputs, and the data {len(classes)} "
                "classes.\nIf the masks are numbered like that, set data.ignore_index=0. If they are "
                "numbered as its outputs are, set model.head=keep. Otherwise, set model.head=new."
            )

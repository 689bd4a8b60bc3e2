"""Labels that are a row of numbers for each example: tags as 0 and 1, or values to predict."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.copies import usable
from hyperprune.data.examples import Collection
from hyperprune.data.framing import Transform
from hyperprune.data.geometry import Intake
from hyperprune.data.naming import head_order
from hyperprune.data.reading import WORDS, listed
from hyperprune.data.splits import Labels, Part, limited, make_splits
from hyperprune.errors import InputError

_MARKS = (-1, -9, -99, -999, -9999)  # that people write for a value that they do not have
_COARSEST = 0.25  # float32's step at a target's mean, over its deviation; rounding then costs R² 0.5 points


@dataclass(frozen=True)
class Targets(ABC):
    config: DataConfig

    dtype: ClassVar[type]  # in which they are stored

    def checked(self, values: Any, place: str) -> np.ndarray:
        """N×K numbers, from N or N×K values."""
        labels = np.asarray(values)
        if labels.dtype.kind == "O":  # as a data frame's are, with None for what it lacks
            plain = [np.nan if x is None or str(x) == "<NA>" else x for x in labels.ravel().tolist()]
            labels = np.array(plain).reshape(labels.shape)
        if labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2) or not labels.size:
            kind = "text" if labels.dtype.kind in "SU" else labels.dtype
            raise InputError(
                f"{place}: holds {kind} of shape {labels.shape}. Give N×K numbers, a row for each example."
            )
        return labels.reshape(len(labels), -1)

    def divided(self, source: Collection, head: Sequence[str]) -> tuple[list[str], Labels, dict[str, Part]]:
        """The columns' names, in the order of a `head` that has them all; their values; and the splits."""
        count = source.splits["train"].labels.shape[1]
        names, labels, known = source.classes or [str(index) for index in range(count)], {}, {}
        for split in source.splits.values():
            if (own := split.labels.shape[1]) != count:
                raise InputError(
                    f"{split.place}: has {own} labels for each example, and the training split has {count}. "
                    "Give all splits the same columns."
                )
        unknown = self._unknown(source)
        for name in source.splits:
            labels[name], known[name] = self._settled(source, name, names, unknown)
        # Two measurements of one picture may differ, so copies are never contradictory.
        given = usable(source, {name: np.zeros(len(own), np.int64) for name, own in labels.items()}, [""])
        given = {name: Part(name, rows[known[name][rows]]) for name, (_, rows) in given.items()}
        strata = {"train": self._strata(labels["train"])}
        parts = make_splits(source, given, strata, self.config)
        parts["train"] = limited(source, parts["train"], strata, self.config)
        order = head_order(head, names)
        return [names[k] for k in order], {name: own[:, order] for name, own in labels.items()}, parts

    def _settled(
        self, source: Collection, name: str, names: list[str], unknown: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A split's labels, and a mask of the examples that are used."""
        split, setting = source.splits[name], self.config.missing_labels

        def first(mask: np.ndarray) -> str:
            row, column = np.unravel_index(mask.argmax(), mask.shape)
            return f"{split.where(int(row))}: its label {names[column]!r} is {split.labels[row, column]:g}"

        missing = unknown(split.labels)
        lacking = missing.any(1)
        if lacking.any():
            if setting not in ("drop", "zero"):
                keep = "" if setting or not np.isfinite(split.labels[missing]).all() else self._or_kept()
                raise InputError(
                    f"{first(missing)}, which may mean that it is not known; {lacking.sum():,} examples "
                    "have such a label. Set data.missing_labels=drop to leave them out, or "
                    f"data.missing_labels=zero to count it as 0{keep}."
                )
            done = "are left out" if setting == "drop" else "have 0 for it"
            source.reading.append(
                f"{lacking.sum():,} examples of {split.name} lack a label, and {done} (data.missing_labels)."
            )
        labels = np.where(missing, np.zeros((), split.labels.dtype), split.labels)
        self._check(labels, first)
        if not (used := ~lacking | (setting == "zero")).any():
            raise InputError(f"{split.place}: every example lacks a label. Set data.missing_labels=zero.")
        return labels.astype(self.dtype), np.asarray(used)

    def seen_whole(self, intake: Intake) -> Intake:
        """What a label says may lie at a picture's edge, so none is cut to its middle."""
        usual = intake.published or Transform((0, 0), 1.0)
        return intake._replace(published=usual._replace(crop_pct=1.0, mode="squash"))

    def augmenting(self) -> DataConfig:
        """The settings, with the task's default augmentation."""
        return self.config

    def units(self, names: list[str], train: np.ndarray) -> dict[str, list[float]] | None:
        return None

    def _or_kept(self) -> str:
        return ""

    @abstractmethod
    def lines(self, names: list[str], values: Labels) -> list[str]:
        """What the user is told of each split's `values`. Refuses those that cannot be scored."""

    @abstractmethod
    def _unknown(self, source: Collection) -> Callable[[np.ndarray], np.ndarray]:
        """Gives a mask of the labels that may stand for none."""

    @abstractmethod
    def _check(self, labels: np.ndarray, first: Callable[[np.ndarray], str]) -> None:
        """`first` names the first label of a mask."""

    @abstractmethod
    def _strata(self, labels: np.ndarray) -> np.ndarray:
        """What stands in for classes when splits are drawn."""


class _Tags(Targets):
    dtype = np.uint8

    def _unknown(self, source: Collection) -> Callable[[np.ndarray], np.ndarray]:
        return lambda labels: np.isnan(labels) | (labels == -1)

    def _check(self, labels: np.ndarray, first: Callable[[np.ndarray], str]) -> None:
        if (wrong := (labels != 0) & (labels != 1)).any():
            raise InputError(
                f"{first(wrong)}, and task=multilabel needs 0 or 1 for each label, as N×K. "
                "For one class each, set task=classification, and for measurements task=regression."
            )

    def _strata(self, labels: np.ndarray) -> np.ndarray:
        """Each example's rarest label, so that training sees every one."""
        order = np.argsort(labels.sum(0), kind="stable")
        return np.where(labels.any(1), order[labels[:, order].argmax(1)], -1)

    def lines(self, names: list[str], values: Labels) -> list[str]:
        train = values["train"]
        lines = [
            f"Labels ({len(names):,}): {listed(names)}. A training example has {train.sum(1).mean():.3g} of "
            f"them on average, and {(~train.any(1)).sum():,} have none."
        ]
        for split, own in values.items():
            if len(own) and not own.any():
                raise InputError(f"data.source: no {WORDS[split]} example has any label. Add some that do.")
            if len(own) and (absent := [name for name, n in zip(names, own.sum(0), strict=True) if not n]):
                fate = "cannot be learnt" if split == "train" else "are left out of that split's mAP"
                lines.append(f"Labels that no {WORDS[split]} example has, which {fate}: {listed(absent)}.")
        return lines


class _Values(Targets):
    dtype = np.float64

    def _unknown(self, source: Collection) -> Callable[[np.ndarray], np.ndarray]:
        """NaN, and a mark such as −1 where that is a column's only negative value among many."""
        marks = []
        for column in np.concatenate([split.labels for split in source.splits.values()]).T:
            values = np.unique(column[np.isfinite(column)])
            marked = len(values) > 4 and values[0] in _MARKS and values[1] >= 0
            marks.append(values[0] if marked and self.config.missing_labels != "keep" else np.nan)
        return lambda labels: ~np.isfinite(labels) | (labels == np.array(marks))

    def _or_kept(self) -> str:
        return ". If it is a value to predict, set data.missing_labels=keep"

    def _check(self, labels: np.ndarray, first: Callable[[np.ndarray], str]) -> None:
        if (wrong := np.abs(labels.astype(np.float64)) >= 1e18).any():
            raise InputError(f"{first(wrong)}, which is too large. Give it in larger units, or correct it.")

    def _strata(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), np.int64)

    def augmenting(self) -> DataConfig:
        """None, as a shift or a crop changes a position, a size or a count."""
        return replace(self.config, augment=self.config.augment or [])

    def units(self, names: list[str], train: np.ndarray) -> dict[str, list[float]]:
        """As float32 holds them."""
        means, deviations = (each.astype(np.float32) for each in (train.mean(0), train.std(0)))
        for name, mean, std, span in zip(names, means, deviations, np.ptp(train, axis=0), strict=True):
            if not span:
                raise InputError(
                    f"data.source: the target {name!r} is {mean:g} in every training example, so there is "
                    "nothing to learn. Remove it, or in a table name the others in data.label_column."
                )
            if np.spacing(abs(mean)) > _COARSEST * std or std < 1e-30:
                raise InputError(
                    f"data.source: the target {name!r} varies by only {std:.3g} around {mean:.9g}, which a "
                    "network's float32 outputs cannot tell apart. Subtract a constant from it."
                )
        return {"mean": means.tolist(), "std": deviations.tolist()}

    def lines(self, names: list[str], values: Labels) -> list[str]:
        columns = zip(names, values["train"].T, strict=True)
        spans = (f"{name} ({own.min():.7g} to {own.max():.7g})" for name, own in columns)
        lines = [f"Targets ({len(names):,}): {listed(spans)}. The network answers in these units."]
        for split, own in values.items():
            if len(own) and (
                same := [n for n, span in zip(names, np.ptp(own, axis=0), strict=True) if not span]
            ):
                lines.append(
                    f"Targets with one value in all {WORDS[split]} examples, so R² 0: {listed(same)}."
                )
        return lines


TARGETS: dict[str, type[Targets]] = {"multilabel": _Tags, "regression": _Values}

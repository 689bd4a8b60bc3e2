"""Deciding, over a whole set, which class each value in its masks stands for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyperprune.config.data import IGNORED
from hyperprune.data.mask_files import Stock
from hyperprune.data.reading import listed
from hyperprune.datasets.legend import CLASSES, COLOURED, Legend, shown
from hyperprune.errors import InputError, some

_BINARY = ["background", "foreground"]
_VOID = ("void", "ignore", "ignored", "unlabelled", "unlabeled")
_GREYS = range(40, 216)  # between black and white, and beyond what JPEG makes of either
_LEVEL_GAP = 16  # values that lie so far apart were chosen to be seen, and are no indices
_NUMBERED = f"write each class's value before its name in {CLASSES}, as `128 road`"
_PNG = "Save the masks as PNG with one value for each class, and resize them only by nearest neighbour."


class Meaning(NamedTuple):
    names: list[str]
    classes: dict[int, int]  # by value; any other is unlabelled
    said: str


def by_colour(stocks: Iterable[Stock]) -> bool:
    """Whether masks with a palette count by what it shows, since its indices would mislead."""
    pairs, plain = set[tuple[int, int]](), False
    for stock in stocks:
        if stock.colours is None:
            plain = True
        else:
            pairs.update(zip(stock.values.tolist(), stock.colours.tolist(), strict=True))
    colours = [colour for _, colour in sorted(pairs)]
    if len(dict(pairs)) < len(pairs):  # each file has a palette of its own
        return True
    grey = max(colours, default=COLOURED) < COLOURED and len(set(colours)) == len(colours)
    return grey and (plain or colours != sorted(colours))


@dataclass
class Values:
    """The values of all masks. `stocks` are by path."""

    place: str
    stocks: Mapping[str, Stock]
    legend: Legend | None
    ignore: int | str | None  # `data.ignore_index`

    def __post_init__(self) -> None:
        self.counts, self.flat, self.first = Counter[int](), Counter[int](), dict[int, str]()
        for path, stock in self.stocks.items():
            for value, count, flat in zip(*(each.tolist() for each in stock[1:4]), strict=True):
                self.counts[value] += count
                self.flat[value] += flat
                self.first.setdefault(value, path)
        self.unlabelled = {self.ignore, IGNORED} if isinstance(self.ignore, int) else {IGNORED}
        if self.ignore == "none":
            self.unlabelled = set()
        self.every = sorted(self.counts)

    def meaning(self) -> Meaning:
        if isinstance(self.ignore, int) and self.ignore != IGNORED and self.ignore not in self.counts:
            raise InputError(
                f"data.ignore_index: no mask has the value {self.ignore}. They have "
                f"{listed(map(shown, self.every))}. Correct it, or remove it."
            )
        meaning = self._smoothed() or self._keyed() or self._binary() or self._levels() or self._indexed()
        if len(meaning.names) > IGNORED:
            raise InputError(
                f"{self.place}: has {len(meaning.names):,} classes, and the limit is {IGNORED}. If each "
                "object has a value of its own, give all objects of a class the same one."
            )
        if len({meaning.classes[value] for value in self.every if value in meaning.classes}) < 2:
            raise InputError(
                f"{self.place}: its masks hold only {listed(map(shown, self.every))}, which is not two "
                "classes. Give masks in which the classes have different values."
            )
        if ignored := [value for value in self.every if value not in meaning.classes]:
            share = sum(self.counts[value] for value in ignored) / self.counts.total()
            said = f"; unlabelled: {listed(map(shown, ignored))}, on {100 * share:.3g}% of the pixels"
            return meaning._replace(said=meaning.said + said)
        return meaning

    def _smoothed(self) -> Meaning | None:
        """Black and white with blurred edges are still two classes. Other blurred masks are lost."""
        jpeg = next((path for path, stock in self.stocks.items() if stock.lossy), None)
        greys = [value for value in self.every if value in _GREYS]
        thin = [value for value in greys if 20 * self.flat[value] < self.counts[value]]
        named = self.legend and len(self.legend.names) > 2
        if not jpeg and (len(thin) < 3 or named):
            return None
        grey, dark = (sum(self.counts[value] for value in each) for each in (greys, range(1, _GREYS.start)))
        if (
            not named
            and self.ignore in (None, "none")
            and 0 <= self.every[0] < _GREYS.start < _GREYS.stop <= self.every[-1] <= 255
            and 20 * sum(self.flat[value] for value in greys) <= grey
            and (jpeg or dark <= 4 * grey)
        ):
            said = "black and white with blurred edges, so values from 128 are the second class"
            return Meaning(self._two_names(), {value: value // 128 for value in self.every}, said)
        if jpeg:
            raise InputError(f"{jpeg}: is a JPEG, which blurs the classes' values into others. {_PNG}")
        if len(thin) >= 8 and 2 * len(thin) > len(greys):
            raise InputError(
                f"{self.first[thin[0]]}: has values that lie only on edges, such as {thin[0]}, as do "
                f"{len(thin)} values in the set, so the masks were smoothed. {_PNG}"
            )
        return None

    def _keyed(self) -> Meaning | None:
        if not (self.legend and self.legend.values):
            return None
        lines = dict(zip(self.legend.values, self.legend.names, strict=True))
        if self.every == [0, 255] and sorted(lines) == [0, 1]:
            return self._binary()
        self._check_known({*lines, *self.unlabelled}, "Add a line for each, or correct the masks.")
        kept = {v: name for v, name in lines.items() if v != self.ignore and name.lower() not in _VOID}
        in_order = kept if max(lines) >= COLOURED else sorted(kept)
        names = list(dict.fromkeys(kept[value] for value in in_order))
        classes = {value: names.index(name) for value, name in kept.items()}
        return Meaning(names, classes, _pairs(classes, names))

    def _binary(self) -> Meaning | None:
        """0 and one other value, which is white, or else a colour."""
        values = [value for value in self.every if value != self.ignore]
        if self.every == [0, 1, 255] and self.ignore is None:
            self._check_one_convention()
        if len(values) != 2 or values[0] != 0 or not (values[1] in (255, 65535) or values[1] >= COLOURED):
            return None
        names = self._two_names()
        return Meaning(names, {0: 0, values[1]: 1}, _pairs({0: 0, values[1]: 1}, names))

    def _check_one_convention(self) -> None:
        ones, whites = ({p for p, stock in self.stocks.items() if v in stock.values} for v in (1, 255))
        if not ones & whites and 4 * len(whites) >= len(ones | whites) and len(whites) > 2:
            raise InputError(
                f"{self.first[255]}: holds 255 and no 1, while {self.first[1]} holds 1, and no mask has "
                f"both. If 255 is unlabelled, set data.ignore_index=255. If both are the object, write the "
                f"lines `0 background`, `1 object` and `255 object` in {CLASSES}."
            )

    def _two_names(self) -> list[str]:
        if not self.legend:
            return _BINARY
        names = self.legend.names
        if len(names) > 2:
            raise InputError(
                f"{self.legend.path}: names {len(names)} classes, and the masks hold only "
                f"{' and '.join(map(shown, self.every))}, which are two. Name those, or correct the masks."
            )
        if self.legend.values:
            names = [name for _, name in sorted(zip(self.legend.values, names, strict=True))]
        return names if len(names) == 2 else [_BINARY[0], *names]

    def _levels(self) -> Meaning | None:
        """Grey levels such as 0, 128 and 255, among which white may well be a class."""
        if self.every[-1] >= COLOURED:
            colours = [
                shown(value) if value >= COLOURED else f"{value} {value} {value}" for value in self.every
            ]
            raise InputError(
                f"{self.first[self.every[-1]]}: is in colour, and nothing says which colour is which class. "
                f"The masks hold:\n{some(colours)}\nWrite each colour before its class's name in {CLASSES}, "
                "as `128 64 128 road`, or save the masks with the class's index as each pixel's value."
            )
        if len(self.every) < 2 or np.diff(self.every).min() < _LEVEL_GAP:
            return None
        values = [value for value in self.every if value not in self.unlabelled]
        if self.legend and len(self.legend.names) > max(values, default=0):
            return None
        if IGNORED in self.counts and self.ignore is None:
            if not self.legend:
                raise InputError(
                    f"{self.place}: its masks hold {listed(map(shown, self.every))}, so 255 may be a class "
                    "or unlabelled. Set data.ignore_index=none for a class, or data.ignore_index=255."
                )
            values = self.every if len(self.legend.names) == len(self.every) else values
        if self.legend and len(self.legend.names) != len(values):
            return None
        return self._in_order(values, self.legend.names if self.legend else [*map(str, values)])

    def _indexed(self) -> Meaning:
        values = [value for value in self.every if value not in self.unlabelled]
        if self.legend:
            return self._listed(self.legend, values)
        for odd in (value for value in values if value < 0 or (value == 65535 and self.ignore != "none")):
            raise InputError(
                f"{self.first[odd]}: holds {odd}, which is no class's index. If it marks unlabelled pixels, "
                f"set data.ignore_index={odd}. Otherwise give it a class's value."
            )
        # Indices with a few gaps stay as they are, so that a prediction has its mask's value.
        if values and values[-1] < min(max(2 * len(values), 32), IGNORED):
            values = [value for value in range(values[-1] + 1) if value not in self.unlabelled]
        return self._in_order(values, [*map(str, values)])

    def _listed(self, legend: Legend, values: list[int]) -> Meaning:
        names, ignore = legend.names, self.ignore
        if len(names) == 1 and values == [0, 1]:
            names = self._two_names()
        numbers = list(range(len(names)))
        if ignore == "none" and values == [*numbers[:-1], IGNORED]:
            numbers = values
        if isinstance(ignore, int) and 0 <= ignore < len(names):
            if names[ignore].lower().strip("_") in (*_VOID, _BINARY[0]):
                names = names[:ignore] + names[ignore + 1 :]
            elif len(names) not in values:
                raise InputError(
                    f"{legend.path}: {names[ignore]!r} may name the ignored value {ignore}, or the next one. "
                    f"To say which, {_NUMBERED}."
                )
            numbers = [number for number in range(len(names) + 1) if number != ignore]
        extra = [value for value in values if value not in numbers]
        self._check_known(
            {*numbers, *self.unlabelled},
            f"Its lines name the values {numbers[0]} to {numbers[-1]}. Add what is missing, such as a first "
            f"line for the background, or {_NUMBERED}."
            + (f" If {extra[0]} is unlabelled, set data.ignore_index={extra[0]}." if len(extra) == 1 else ""),
        )
        return self._in_order(numbers, names)

    def _in_order(self, values: list[int], names: list[str]) -> Meaning:
        classes = {value: number for number, value in enumerate(values)}
        return Meaning(names, classes, _pairs(classes, names))

    def _check_known(self, known: set[int], fix: str) -> None:
        if self.legend and (unknown := [value for value in self.every if value not in known]):
            found = some(f"{shown(value)}, as in {self.first[value]}" for value in unknown)
            raise InputError(
                f"{self.legend.path}: has no class for these values in the masks:\n{found}\n{fix}"
            )


def _pairs(classes: dict[int, int], names: list[str]) -> str:
    if all(value == number for value, number in classes.items()):
        return f"the values 0 to {len(names) - 1} are the classes"
    pairs = (f"{shown(value)} → {number} ({names[number]})" for value, number in classes.items())
    return f"values become classes as {listed(pairs)}"

"""A source of pictures with masks."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from hyperprune.config.data import IGNORED, DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.decoding import BrokenImageError, opened, turn_of
from hyperprune.data.examples import Collection
from hyperprune.data.mask_classes import Meaning, Values, by_colour
from hyperprune.data.mask_files import Stock, mask_values, stock_of
from hyperprune.data.pictures import read_listing, shown_pass
from hyperprune.data.reading import by
from hyperprune.data.threads import in_order
from hyperprune.datasets.entries import Paths
from hyperprune.datasets.legend import CLASSES, COLOURED, shown
from hyperprune.datasets.masks import MaskListing, list_masks
from hyperprune.errors import InputError, some


def read_masks(
    config: DataConfig, partition: PartitionConfig | None, survey: Path, output: Path | None
) -> Collection:
    listing = list_masks(Path(config.source), config.columns, partition)
    source = read_listing(listing, config.source, False, survey, output)
    stocks = _stocks(config.source, [path for paths in listing.masks.values() for path in paths])
    turns = _turns(source, listing, stocks)
    keys = listing.legend.values if listing.legend else None
    if coloured := max(keys or [0]) >= COLOURED or by_colour(stocks.values()):
        stocks = {path: _as_shown(stock) for path, stock in stocks.items()}
    meaning = Values(config.source, stocks, listing.legend, config.ignored).meaning()
    for name, split in source.splits.items():
        split.labels = np.zeros((len(listing.masks[name]), len(meaning.names)), np.int32)
        for amounts, path in zip(split.labels, listing.masks[name], strict=True):
            classes = _classes_of(stocks[path].values, meaning)
            amounts[:] = np.bincount(classes, stocks[path].counts, IGNORED + 1)[: len(amounts)]
        split.layer = partial(_mask, listing.masks[name], meaning, coloured, turns)
    if not listing.legend:
        _check_trained(source, listing, meaning)
    source.classes = meaning.names
    named = f"named by {listing.legend.path}" if listing.legend else f"without a {CLASSES} to name them"
    named += ", by the colours that their palettes show" * (
        coloured and any(each.colours is not None for each in stocks.values())
    )
    source.reading.append(f"Masks, {named}: {meaning.said} (data.ignore_index).")
    return source


def _stocks(place: str, paths: list[str]) -> dict[str, Stock]:
    def tried(index: int) -> Stock | str:
        try:
            return stock_of(paths[index])
        except BrokenImageError as error:
            return error.summary

    found = list(shown_pass(in_order(tried, len(paths)), len(paths), "checking"))
    if problems := [each for each in found if isinstance(each, str)]:
        raise InputError(
            f"{place}: {len(problems):,} of {len(paths):,} masks cannot be used:\n{some(problems)}\n"
            "Replace them, or remove them and their pictures."
        )
    return {path: each for path, each in zip(paths, found, strict=True) if isinstance(each, Stock)}


def _as_shown(stock: Stock) -> Stock:
    return stock if stock.colours is None else stock._replace(values=stock.colours)


def _turns(
    source: Collection, listing: MaskListing, stocks: Mapping[str, Stock]
) -> dict[str, Image.Transpose]:
    """The masks that were drawn on their pictures as stored, and not as EXIF turns them. Checks all sizes.

    The sizes tell that only for a quarter turn of an oblong. The other turned pictures follow those.
    """
    stored, unclear, wrong, upright = {}, {}, [], 0
    for name, split in source.splits.items():
        for row, mask in enumerate(listing.masks[name]):
            own, size = tuple(split.sizes[row, :2].tolist()), stocks[mask].size
            turn, quarter = _turn(split.where(row))
            if turn is not None and _turn(mask)[0] is not None:
                turn = None
            if size == own and turn is not None:
                if quarter and own != own[::-1]:
                    upright += 1
                else:
                    unclear[mask] = turn
            elif turn is not None and quarter and size == own[::-1]:
                stored[mask] = turn
            elif size != own:
                wrong.append(f"{mask} is {by(size)}, and {split.where(row)} is {by(own)}")
    if wrong:
        raise InputError(
            f"{len(wrong):,} masks have another height and width than their pictures:\n{some(wrong)}\n"
            "Give each mask its picture's size, resizing only by nearest neighbour."
        )
    if stored and upright and unclear:
        raise InputError(
            f"{next(iter(unclear))}: its picture is turned by EXIF, and of such masks some were drawn "
            "upright and some not. Save the pictures upright, without that tag, and the masks to match."
        )
    turns = stored | unclear if stored else {}
    if count := len(stored) + len(unclear) + upright:
        fate = f"{len(turns):,} of their masks are turned with them" if turns else "their masks are upright"
        source.reading.append(f"EXIF turns {count:,} pictures upright; {fate}.")
    return turns


def _turn(path: str) -> tuple[Image.Transpose | None, bool]:
    with opened(path) as image:
        return turn_of(image)


def _classes_of(values: np.ndarray, meaning: Meaning) -> np.ndarray:
    return np.array([meaning.classes.get(value, IGNORED) for value in values.tolist()], np.uint8)


def _mask(
    paths: Paths, meaning: Meaning, coloured: bool, turns: Mapping[str, Image.Transpose], row: int
) -> np.ndarray:
    mask, palette, _ = mask_values(path := paths[row])
    if mask.dtype == np.uint8:
        mask = _classes_of(palette if coloured and palette is not None else np.arange(256), meaning)[mask]
    else:
        values, places = np.unique(mask, return_inverse=True)
        mask = _classes_of(values, meaning)[places].reshape(mask.shape)
    return np.asarray(Image.fromarray(mask).transpose(turns[path])) if path in turns else mask


def _check_trained(source: Collection, listing: MaskListing, meaning: Meaning) -> None:
    """Where no file names the classes, a value that training lacks is more likely a slip than a class."""
    trained, values = source.splits["train"].labels.any(0), {k: v for v, k in meaning.classes.items()}
    for name, split in source.splits.items():
        if len(unseen := np.flatnonzero(split.labels.any(0) & ~trained)):
            rows = (split.labels[:, unseen] > 0).argmax(0).tolist()
            found = (
                f"{shown(values[label])}, as in {listing.masks[name][row]}"
                for label, row in zip(unseen.tolist(), rows, strict=True)
            )
            raise InputError(
                f"{split.place}: these values of the {name} split are in no training mask:\n{some(found)}\n"
                f"Correct them, add training pictures of them, or name all classes in {CLASSES}."
            )

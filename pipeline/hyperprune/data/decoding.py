"""Reading an image file's values as they were saved: upright, at their full depth, with every band."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from hyperprune.data.info import Shape
from hyperprune.datasets.folders import IMAGE_SUFFIXES
from hyperprune.errors import InputError, gist

MAX_PIXELS = 150_000_000
_TOO_LARGE = f"has over {MAX_PIXELS // 10**6} megapixels, which is the limit"
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it gives the low one.
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}
# libtiff has put these into the machine's byte order already, and Pillow would swap them again.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}

# MAX_PIXELS takes the place of Pillow's lower threshold. A filter set per call would not be thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about metadata, which is not used
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # photo editors leave megabytes of XMP
_read_dpi = JpegImagePlugin.JpegImageFile._read_dpi_from_exif


def _try_dpi(image: JpegImagePlugin.JpegImageFile) -> None:
    """A malformed resolution, which nothing here needs, would make Pillow disown the whole JPEG."""
    with suppress(Exception):
        _read_dpi(image)


JpegImagePlugin.JpegImageFile._read_dpi_from_exif = _try_dpi  # type: ignore[method-assign,assignment]


class BrokenImageError(InputError):
    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}. Replace or remove it.")
        self.summary = f"{path}: {cause}"


class LargeImageError(BrokenImageError):
    pass


class _UnreadError(Exception):
    """A sound file, of which Pillow would give only a part."""


@contextmanager
def opened(path: str | Path, file: IO[bytes] | None = None) -> Iterator[Image.Image]:
    """The picture, with only its header read, from `file` if given. A failure in the block names `path`."""
    try:
        with Image.open(file or path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise LargeImageError(path, _TOO_LARGE) from None
    except _UnreadError as error:
        raise BrokenImageError(path, f"{error}, which can be given only as arrays, in a .npz") from None
    except UnidentifiedImageError:
        cause = "is empty, or is not an image"
        if Path(path).suffix.lower() in (".tif", ".tiff"):
            cause += ", or has float64 values or several float or signed bands, which need a .npz"
        raise BrokenImageError(path, cause) from None
    except Exception as error:  # decoders raise errors of every kind
        reason = getattr(error, "strerror", None) or gist(error)
        raise BrokenImageError(path, f"cannot be read ({reason})") from None


def size_of(image: Image.Image) -> Shape:
    """Height, width, and 1 for grey or 3 for colour."""
    grey = (image.mode != "P" and Image.getmodebase(image.mode) == "L") or _layout(image) == "LA;16B"
    return image.height, image.width, 1 if grey else 3


def undeclared(image: Image.Image) -> bool:
    """Whether this is a TIFF with a fourth band that it does not call alpha."""
    tags = _tags(image)
    four = image.mode in ("RGB", "RGBA") and tags.get(Tag.SamplesPerPixel) == 4
    return four and not any(tags.get(Tag.ExtraSamples, ()))


def decoded(image: Image.Image) -> np.ndarray:
    """H×W×C values of the file's own type. C is 1 or 3, and one more with alpha or another band."""
    layout, tags = _layout(image), _tags(image)
    bands, bits = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (8,))[0]
    if bands > 4:
        raise _UnreadError(f"has {bands} bands")
    if bands > 1 and tags.get(Tag.PlanarConfiguration) == 2 and (bits > 8 or bands > len(image.getbands())):
        raise _UnreadError(f"has {bands} bands of {bits} bits in separate planes")
    if layout == "LA;16B":
        return np.ascontiguousarray(_read_as(image, "RGBA")).view(">u2").astype(np.uint16)
    if layout in _LOW_BYTES:
        return _read_as(image, layout).astype(np.uint16) << 8 | _read_as(image, _LOW_BYTES[layout])
    if layout in _NATIVE and tags.get(Tag.Compression, 1) != 1:
        return _read_as(image, _NATIVE[layout])
    values, signed = _values(image), tags.get(Tag.SampleFormat, (1,))[0] == 2
    if tags and (image.mode, bits, signed) in (("L", 8, True), ("I", 32, False)):
        return values.view(np.int8 if signed else np.uint32)
    return values


def _values(image: Image.Image) -> np.ndarray:
    padded = undeclared(image) and image.mode == "RGB"
    image = upright(image)
    if padded:
        return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
    if not image.mode.startswith(("I", "F")):
        mode = ("L" if size_of(image)[2] == 1 else "RGB") + "A" * image.has_transparency_data
        image = image if image.mode == mode else image.convert(mode)
    values = np.atleast_3d(np.asarray(image))
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def upright(image: Image.Image) -> Image.Image:
    image.load()
    return image.transpose(_TURNS[orientation]) if (orientation := _orientation(image)) in _TURNS else image


def turn_of(image: Image.Image) -> tuple[Image.Transpose | None, bool]:
    """What makes the picture upright, and whether that exchanges its height and width."""
    # Pillow would decode a PNG to look for a tag after its pixels, where writers do not put it.
    orientation = 1 if image.format == "PNG" and "exif" not in image.info else _orientation(image)
    return _TURNS.get(orientation), orientation >= 5


def turned(image: Image.Image) -> bool:
    """Whether the upright picture has its height and width exchanged."""
    return _orientation(image) >= 5


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # malformed metadata says nothing about the pixels
        if (orientation := image.getexif().get(Tag.Orientation)) in _TURNS:
            return orientation
    return 1


def _tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _layout(image: Image.Image) -> str | None:
    """Pillow's name for the order of a PNG's or TIFF's bytes, until it is decoded."""
    if image.format not in ("PNG", "TIFF") or not (tiles := getattr(image, "tile", None)):
        return None
    return str(tiles[0].args if image.format == "PNG" else tiles[0].args[0])


def _read_as(image: Any, layout: str) -> np.ndarray:
    """The file's values if its bytes were in this order. `image` itself stays as it is."""
    with Image.open(image.fp, formats=_formats()) as again:
        again.tile = [
            tile._replace(args=layout if image.format == "PNG" else (layout, *tile.args[1:]))
            for tile in image.tile
        ]
        return _values(again)


@cache
def _formats() -> list[str]:
    """Whatever a file's name, it goes only to these decoders, and not, say, to Ghostscript."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known))

"""Decode any supported format with Pillow."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from feedline.images.formats import IMAGE_SUFFIXES_BY_CODEC
from feedline.images.pixels import Pixels, orient_pixels, orient_size
from feedline.tree.dtype_names import Array

_MAX_16_BIT_VALUE = 65535


def open_with_pillow(data: bytes) -> Image.Image:
    """Read the header of `data`, detecting the format from its content."""
    codecs = list(IMAGE_SUFFIXES_BY_CODEC)  # some of Pillow's other formats run external programs
    try:
        return Image.open(io.BytesIO(data), formats=codecs)
    except UnidentifiedImageError:
        raise ValueError(f"these {len(data)} bytes are not an image in any of {codecs}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image is above the pixel limit, twice PIL.Image.MAX_IMAGE_PIXELS: {error}") from None


def get_orientation(image: Image.Image) -> int:
    with contextlib.suppress(SyntaxError, ValueError):  # damaged metadata leaves the pixels usable
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in range(2, 9):
            return int(orientation or 1)
    return 1


def convert_to_rgb(image: Image.Image) -> Array:
    """Return what `image.convert("RGB")` does, but with 16-bit values scaled instead of clipped."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        # Pillow gives the 16 bits of these two formats the mode of 32-bit integers.
        max_value = _MAX_16_BIT_VALUE if image.mode != "I" or image.format in ("PNG", "PPM") else 255
        if image.mode == "F" or not 0 <= values.min() <= values.max() <= max_value:
            raise ValueError(f"pixels of type {values.dtype} have no standard range; store the image as an array")
        if image.mode != "I" and getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
            values = max_value - values  # 0 is white, which Pillow applies only to 8 bits
        step = max_value // 255
        image = Image.fromarray(((values.astype(np.uint32) + step // 2) // step).astype(np.uint8))
    if image.mode != "RGB":
        image.info.pop("transparency", None)  # alpha is discarded, and Pillow would warn about a palette's
        image = image.convert("RGB")
    return np.asarray(image)


class PillowImage:
    def __init__(self, data: bytes) -> None:
        self.image = open_with_pillow(data)
        if self.image.format != "JPEG":
            self.image.load()  # Pillow turns a TIFF upright here, and a PNG may have its orientation after its pixels
        self._orientation = get_orientation(self.image)
        self.size = orient_size(self.image.size, self._orientation)

    def decode_pixels(self, max_reduction: float = 1, row_count: int | None = None) -> Pixels:
        return orient_pixels(convert_to_rgb(self.image), 1, self.size, self._orientation)

"""Reduce an encoded image to a given short side, and encode it again."""

from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from feedline.images.decoding import check_image, open_image
from feedline.images.encoding import copy_pixels, encode_losslessly
from feedline.images.pillow import open_with_pillow
from feedline.images.pixels import get_max_reduction

_JPEG_FORMATS = "JPEG", "MPO"
_PNG_BIT_DEPTH_OFFSET = 24
# The filter of torchvision's `Resize`. It never overshoots, so the range of 16-bit and float values is kept.
_FILTER = Image.Resampling.BILINEAR


class LossyResizeError(ValueError):
    """A valid image has content that Pillow would discard."""


def resize_image(data: bytes, short_side: int, quality: int, is_mask: bool = False) -> bytes:
    """Return `data` itself if the image is small enough. A mask keeps its mode, and gets no new values."""
    image = open_with_pillow(data)
    if min(image.size) <= short_side:
        check_image(data)
        return data
    if image.format in _JPEG_FORMATS and not is_mask:
        return _encode_jpeg(_resize_jpeg(data, short_side, is_gray=image.mode == "L"), quality)
    if image.format not in _JPEG_FORMATS:
        _reject_lossy_resize(image, data)
    image = copy_pixels(image)
    ImageOps.exif_transpose(image, in_place=True)
    size = _get_resized_size(image.size, short_side)
    if is_mask:
        return encode_losslessly(image.resize(size, Image.Resampling.NEAREST))
    if image.mode.startswith("I;16"):
        values = np.asarray(Image.fromarray(np.asarray(image, np.int32)).resize(size, _FILTER))
        return encode_losslessly(Image.fromarray(values.astype(np.uint16)))
    if image.mode in ("I", "F"):
        return encode_losslessly(image.resize(size, _FILTER))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return _encode_jpeg(image.convert(mode).resize(size, _FILTER), quality)
    # Pillow would multiply the colors by alpha, which changes what a decoder that discards alpha returns.
    bands = [band.resize(size, _FILTER) for band in image.convert(mode + "A").split()]
    return encode_losslessly(Image.merge(mode + "A", bands))


def _get_resized_size(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    return size[0] * short_side // min(size), size[1] * short_side // min(size)


def _resize_jpeg(data: bytes, short_side: int, is_gray: bool) -> Image.Image:
    encoded = open_image(data)
    size = _get_resized_size(encoded.size, short_side)
    array, reduction, (left, top) = encoded.decode_pixels(get_max_reduction(encoded.size, size))
    box = left, top, left + encoded.size[0] / reduction, top + encoded.size[1] / reduction
    image = Image.fromarray(np.ascontiguousarray(array[..., 0] if is_gray else array))
    return image.resize(size, _FILTER, box)


def _encode_jpeg(image: Image.Image, quality: int) -> bytes:
    """Return a baseline JPEG without metadata, which is the fastest kind to decode."""
    color_space, subsampling = ("GRAY", "Gray") if image.mode == "L" else ("RGB", "420")
    pixels = np.atleast_3d(np.asarray(image))
    data: bytes = simplejpeg.encode_jpeg(pixels, quality, color_space, subsampling, fastdct=False)
    return data


def _reject_lossy_resize(image: Any, data: bytes) -> None:
    if getattr(image, "is_animated", False):
        check_image(data)
        raise LossyResizeError("the image has several frames, of which resize would keep only the first")
    if len(image.getbands()) > 1 and _has_16_bit_samples(image, data):
        check_image(data)
        raise LossyResizeError("the image has several 16-bit channels, which resize would reduce to 8 bits")


def _has_16_bit_samples(image: Any, data: bytes) -> bool:
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) > 8)
    if image.format == "PPM":  # its other decoders take the maximum value as their last argument
        codec, _, _, arguments = image.tile[0]
        return bool(codec != "raw" and arguments[-1] > 255)
    return image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16

"""Find the images in a store."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.images.decoding import open_image, read_image_bytes
from feedline.images.formats import IMAGE_SUFFIXES_BY_CODEC
from feedline.images.pillow import PillowImage
from feedline.storage.schema import iter_leaf_fields
from feedline.storage.store import Store
from feedline.tree.convert import to_ndarray
from feedline.tree.errors import KeyPath, get_type_name

MAX_SAMPLE_COUNT = 64
_CHANNEL_COUNTS = 1, 3, 4
_IMAGE_SUFFIXES = tuple(" ".join(IMAGE_SUFFIXES_BY_CODEC.values()).split())


def sample_field_values(store: Store, path: KeyPath) -> Iterator[tuple[int, Any]]:
    """Yield `(index, value)` for some samples, evenly spaced because stores are often sorted by class."""
    column = store.select([path]) if path else store
    for index in np.linspace(0, len(store) - 1, min(MAX_SAMPLE_COUNT, len(store))).round().astype(np.int64).tolist():
        value = column[index]
        for key in path:  # a selection renumbers the items of a tuple
            value = None if value is None else value[0 if isinstance(value, tuple) else key]
        yield index, value


def find_image_field(store: Store, includes_arrays: bool) -> KeyPath | None:
    """Return the field with the largest images, because bounding boxes and other small matrices also look like them."""
    areas = {}
    for path, _ in iter_leaf_fields(store.schema):
        value = next((value for _, value in sample_field_values(store, path) if value is not None), None)
        with contextlib.suppress(ValueError, OSError):
            if isinstance(value, bytes) or (isinstance(value, str) and value.lower().endswith(_IMAGE_SUFFIXES)):
                areas[path] = math.prod(open_image(read_image_bytes(value)).size)
            elif includes_arrays and isinstance(value, torch.Tensor):
                areas[path] = math.prod(convert_to_image(value, 1).size)
    return max(areas, key=areas.__getitem__, default=None)


def convert_to_image(value: Any, min_side: float) -> Image.Image:
    """A JPEG may be reduced until its short side is `min_side`."""
    if isinstance(value, (bytes, str)) or (isinstance(value, dict) and value.keys() & {"bytes", "path"}):
        image = open_image(read_image_bytes(value))
        if isinstance(image, PillowImage) and image.image.mode[0] in "IF":  # its values may fill only part of the range
            return _create_image(np.asarray(image.image))
        return Image.fromarray(np.ascontiguousarray(image.decode_pixels(min(image.size) / min_side).array))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"expected an encoded image or an array, found {get_type_name(value)}")
    pixels = to_ndarray(value)
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS)
    if not has_image_shape or not pixels.size or value.is_complex():
        raise ValueError(f"expected height and width with 1, 3 or 4 channels, found {value.dtype} {list(value.shape)}")
    return _create_image(pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels)


def _create_image(pixels: Any) -> Image.Image:
    """Scale non-uint8 `pixels` from [0, 1] to [0, 255]. A wider range, as in a normalized image, is rescaled to fit."""
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        min_value, max_value = min(pixels.min(), 0), max(pixels.max(), 1)
        pixels = ((pixels - min_value) / (max_value - min_value) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels)

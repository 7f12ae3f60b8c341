"""Decode one crop of an image, with antialiased bilinear resizing in `uint8`."""

import math

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from feedline.images.crops import Crop
from feedline.images.pixels import EncodedImage, Pixels, get_max_reduction
from feedline.tree.dtype_names import Array

# Torch resizes a whole box. Pillow is several times slower, but computes only the window.
_MAX_RESIZED_AREA_FACTOR = 6


def decode_crop(image: EncodedImage, crop: Crop) -> Array:
    """Return a `[3, height, width]` view of the output."""
    (left, top, width, height), resized, (x, y, window_width, window_height), is_flipped = crop
    max_reduction = get_max_reduction((width, height), resized)
    pixels = image.decode_pixels(max_reduction, top + height)
    if pixels.reduction > 1 or resized[0] * resized[1] > _MAX_RESIZED_AREA_FACTOR * window_width * window_height:
        output = _resize_window(pixels, crop)
    else:
        output = _resize_array(pixels.array[top : top + height, left : left + width], resized)
        output = output[:, y : y + window_height, x : x + window_width]
    return output[:, :, ::-1] if is_flipped else output


def _resize_array(array: Array, size: tuple[int, int]) -> Array:
    if array.shape[1::-1] == size:
        return array.transpose(2, 0, 1)
    # Torch's vectorized kernel needs dense channels-last input, and NumPy makes it much faster than torch.
    batch = torch.from_numpy(array[None].copy().transpose(0, 3, 1, 2))
    resized: Array = interpolate(batch, size[::-1], mode="bilinear", antialias=True).numpy()[0]
    return resized


def _resize_window(pixels: Pixels, crop: Crop) -> Array:
    """A reduction puts a crop's edges between pixels, which only Pillow can express. Rounding would shift it."""
    bounds, edges = [], []
    region = crop.get_source_region()
    for axis, origin in enumerate(pixels.origin):
        box_start, start = (origin + box[axis] / pixels.reduction for box in (crop.box, region))
        box_stop = box_start + crop.box[axis + 2] / pixels.reduction
        first, last = math.floor(box_start), min(math.ceil(box_stop), pixels.array.shape[1 - axis])
        bounds.append(slice(first, last))
        edges.append((start - first, min(start + region[axis + 2] / pixels.reduction, last) - first))
    (left, right), (top, bottom) = edges
    image = Image.fromarray(np.ascontiguousarray(pixels.array[bounds[1], bounds[0]]))
    resized = image.resize(crop.window[2:], Image.Resampling.BILINEAR, (left, top, right, bottom))
    return np.asarray(resized).transpose(2, 0, 1)

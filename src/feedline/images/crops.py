"""Choose the region of an image that becomes the output, before any pixel is decoded."""

import dataclasses
import math
from typing import Literal, NamedTuple

import numpy as np

from feedline.sampling.shuffle import hash_indices
from feedline.tree.dtype_names import Array

# Left, top, width and height.
Box = tuple[int, int, int, int]

_ATTEMPT_COUNT = 10
# The flip, the left and top edges, and an area and an aspect ratio for each attempt.
DRAW_COUNT = 3 + 2 * _ATTEMPT_COUNT


class Crop(NamedTuple):
    """The output is `window` of the image's `box` resized to `resized`, and then flipped."""

    box: Box
    resized: tuple[int, int]
    window: Box
    is_flipped: bool

    def get_source_region(self) -> tuple[float, float, float, float]:
        """Return `window` as the left, top, width and height in the image."""
        (left, top, width, height), (x, y, window_width, window_height) = self.box, self.window
        x_scale, y_scale = width / self.resized[0], height / self.resized[1]
        return left + x * x_scale, top + y * y_scale, window_width * x_scale, window_height * y_scale


def draw_uniforms(draw_keys: Array) -> Array:
    """Return the numbers in [0, 1) that `choose_crop` takes, as one row for each key."""
    hashes = hash_indices(draw_keys[:, None] + np.arange(DRAW_COUNT, dtype=np.uint64), 0)
    uniforms: Array = (hashes >> 11) * 2.0**-53
    return uniforms


@dataclasses.dataclass(frozen=True)
class CropOptions:
    # The output's width and height, or None for the whole image.
    output_size: tuple[int, int] | None
    crop: Literal["center", "random"]
    resize: int | None
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def choose_crop(self, size: tuple[int, int], uniforms: list[float]) -> Crop:
        is_flipped, output_size = self.flip and uniforms[0] < 0.5, self.output_size
        if output_size is not None and self.crop == "random":
            return Crop(self._choose_random_box(*size, uniforms), output_size, (0, 0, *output_size), is_flipped)
        resized = self._get_resized_size(*size)
        width, height = output_size or resized
        # Sizes and offsets are rounded as in torchvision's Resize and CenterCrop.
        window = round((resized[0] - width) / 2), round((resized[1] - height) / 2), width, height
        return Crop((0, 0, *size), resized, window, is_flipped)

    def _get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the smallest size with the image's aspect ratio that covers a square of `resize`, or the output."""
        min_size = self.output_size if self.resize is None else (self.resize, self.resize)
        if min_size is None:
            return width, height
        if min_size[0] * height >= min_size[1] * width:
            return min_size[0], min_size[0] * height // width
        return min_size[1] * width // height, min_size[1]

    def _choose_random_box(self, width: int, height: int, uniforms: list[float]) -> Box:
        (min_scale, max_scale), (min_ratio, max_ratio) = self.scale, self.ratio
        for index in range(3, DRAW_COUNT, 2):
            area = width * height * (min_scale + (max_scale - min_scale) * uniforms[index])
            ratio = min_ratio * (max_ratio / min_ratio) ** uniforms[index + 1]
            box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < box_width <= width and 0 < box_height <= height:
                left, top = uniforms[1] * (width - box_width + 1), uniforms[2] * (height - box_height + 1)
                return int(left), int(top), box_width, box_height
        # The largest central box whose aspect ratio is in range.
        box_width = min(max(round(height * max_ratio), 1), width)
        box_height = min(max(round(width / min_ratio), 1), height)
        return (width - box_width) // 2, (height - box_height) // 2, box_width, box_height

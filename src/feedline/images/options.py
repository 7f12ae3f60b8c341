"""Validate the arguments of `decode_images`."""

import dataclasses
import math
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from feedline.images.crops import CropOptions
from feedline.images.normalization import Normalization


@dataclasses.dataclass(frozen=True)
class OutputFormat:
    """What images must have in common to share a batch."""

    size: tuple[int, int] | None
    normalization: Normalization | None
    crop_key: Hashable | None

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.normalization is None else self.normalization.dtype


def parse_crop_options(size: Any, crop: Any, resize: Any, flip: Any, scale: Any, ratio: Any) -> CropOptions:
    if crop not in ("center", "random"):
        raise ValueError(f'crop must be "center" or "random", found {crop!r}')
    if _parse_range("scale", scale)[0] > 1:
        raise ValueError(f"scale is a fraction of the area, so its minimum must be at most 1; found {scale!r}")
    if not isinstance(flip, (bool, np.bool_)):
        raise TypeError(f"flip must be True, for half of the images, or False; found {flip!r}")
    output_size = None
    if size is not None:
        sides = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be an integer or (height, width), found {size!r}")
        output_size = parse_positive_integer("size", sides[1]), parse_positive_integer("size", sides[0])
    if crop == "random" and output_size is None:
        raise ValueError('crop="random" requires size, to which each crop is resized')
    if resize is not None:
        resize = parse_positive_integer("resize", resize)
        if crop == "random":
            raise ValueError('resize applies before a center crop; crop="random" chooses its own scale, so omit resize')
        if output_size is not None and resize < max(output_size):
            raise ValueError(f"resize={resize} is the short side before the crop, so it must be at least size={size}")
    return CropOptions(
        output_size, crop, resize, bool(flip), _parse_range("scale", scale), _parse_range("ratio", ratio)
    )


def parse_positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, found {value!r}")
    return int(value)


def _parse_range(name: str, value: Any) -> tuple[float, float]:
    bounds = _parse_numbers(value)
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] or not bounds[name == "scale"]:
        raise ValueError(f"{name} must be a positive range (minimum, maximum), found {value!r}")
    return bounds[0], bounds[1]


def _parse_numbers(value: Any) -> tuple[float, ...]:
    """Return no numbers if any is invalid."""
    try:
        values = tuple(np.asarray(value.tolist() if hasattr(value, "tolist") else value, float).ravel().tolist())
    except (TypeError, ValueError):
        return ()
    return values if all(map(math.isfinite, values)) else ()


def parse_normalization(mean: Any, std: Any, dtype: Any) -> Normalization | None:
    if (mean is None) != (std is None):
        raise ValueError(f"mean and std must be passed together, found mean={mean!r} and std={std!r}")
    if mean is None and dtype in (None, torch.uint8):
        return None
    dtype = torch.float32 if dtype is None else dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating torch.dtype, or torch.uint8 without mean and std; found {dtype!r}")
    means, stds = map(_parse_numbers, (0, 1) if mean is None else (mean, std))
    if len(means) not in (1, 3) or not all(0 <= value <= 1 for value in means):
        raise ValueError(f"mean must be one or three numbers from 0 to 1, the range of pixels / 255; found {mean!r}")
    if len(stds) not in (1, 3) or min(stds) <= 0:
        raise ValueError(f"std must be one or three positive numbers, found {std!r}")
    return Normalization((means * 3)[:3], (stds * 3)[:3], dtype)

"""Validation of sample indices."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from feedline.tree.dtype_names import Array


def normalize_index(index: Any, size: int) -> int:
    index = operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for {size} samples")
    return int(index % size)


def normalize_indices(indices: Any, size: int) -> Array:
    """Convert a sequence of integers, a slice or a mask to an array of indices in `range(size)`."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(size))
    if isinstance(indices, range):  # `asarray` would iterate over it
        indices = np.arange(indices.start, indices.stop, indices.step)
    array = indices.numpy(force=True) if isinstance(indices, torch.Tensor) else np.asarray(indices)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if not array.size:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"expected integer indices, or a mask of {size} samples; found {indices!r:.60}")
    minimum = array.min()
    for extreme in (minimum, array.max()):
        normalize_index(extreme, size)
    return array.astype(np.int64) % size if minimum < 0 else array.astype(np.int64)


def collect_integer_indices(indices: Iterable[Any], option_name: str) -> Array:
    """Return a sampler's `indices` as an array. `option_name` is the loader option that requires integers."""

    def convert_index(index: Any) -> int:
        try:
            return operator.index(index)
        except TypeError:
            hint = "; pass a sampler of batches as batch_sampler" if isinstance(index, list) else ""
            raise TypeError(
                f"{option_name} requires integer indices, but the sampler yielded {index!r:.60}{hint}"
            ) from None

    return np.fromiter(map(convert_index, indices), np.int64)


def compress_indices(indices: Array) -> tuple[bool, Array]:
    """Return `indices` in a small form for pickling: whether it is a bitmap, and the data."""
    size = int(indices.max(initial=0)) + 1
    if size > 32 * len(indices) or (indices[1:] <= indices[:-1]).any():
        return False, indices.astype(np.min_scalar_type(size))
    mask = np.zeros(size, bool)
    mask[indices] = True
    return True, np.packbits(mask)


def decompress_indices(compressed: tuple[bool, Array]) -> Array:
    is_bitmap, data = compressed
    return np.flatnonzero(np.unpackbits(data)) if is_bitmap else data.astype(np.int64)

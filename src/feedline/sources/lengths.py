"""The lengths that a token budget counts."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, format_path

# Takes valid indices, or a range of them with step 1. Returns their lengths as `int64`, or `float64` for a float field.
LengthReader = Callable[[Array | range], Array]

# Small enough that a block's temporary arrays stay in the CPU cache.
LENGTH_BLOCK_SIZE = 1 << 16


def to_array_index(indices: Array | range) -> Any:
    return slice(indices.start, indices.stop) if isinstance(indices, range) else indices


def create_array_length_reader(lengths: Array) -> LengthReader:
    return lambda indices: lengths[to_array_index(indices)]


def iter_length_blocks(
    read_lengths: LengthReader, sample_count: int, block_size: int = LENGTH_BLOCK_SIZE
) -> Iterator[tuple[int, Array]]:
    """Yield the first index and the lengths of each block of consecutive samples."""
    for start in range(0, sample_count, block_size):
        yield start, read_lengths(range(start, min(start + block_size, sample_count)))


def read_all_lengths(read_lengths: LengthReader, sample_count: int) -> Array:
    lengths = np.empty(sample_count, read_lengths(range(min(sample_count, 1))).dtype)
    for start, block in iter_length_blocks(read_lengths, sample_count):
        lengths[start : start + len(block)] = block
    return lengths


def find_length_axis(shape: Sequence[int | None], path: KeyPath) -> int:
    """Return the axis of `shape` that is a length. An axis whose size varies between samples is None."""
    varying_axes = [axis for axis, size in enumerate(shape) if size is None]
    candidates = varying_axes or [axis for axis, size in enumerate(shape) if size != 1] or [0]
    if len(candidates) > 1:
        axes = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(
            f"the length of {format_path('sample', path)} is ambiguous: its shape is [{axes}], in which "
            f"{len(varying_axes)} axes vary between samples; pass length as an array, or name an integer field"
        )
    return candidates[0]


def scan_lengths(dataset: Any, path: KeyPath, axis: int | None) -> Array:
    """Implement `BatchSource.get_lengths` by reading every sample."""
    shapes: Array = np.empty((len(dataset), 0), np.int64)
    for index in range(len(shapes)):
        sample = dataset[index]
        try:
            shape = _get_field_shape(sample, path)
        except (LookupError, TypeError) as error:
            raise ValueError(f"{format_path('sample', path)} of sample {index} has no length: {error!r}") from None
        if len(shape) > shapes.shape[1]:
            shapes = np.pad(shapes, ((0, 0), (0, len(shape) - shapes.shape[1])))
        if isinstance(shape[0], float):  # a duration
            shapes = shapes.astype(np.float64, copy=False)
        shapes[index, : len(shape)] = shape
    if not len(shapes):
        return np.empty(0, np.int64)
    if axis is None:
        # An empty sample often lacks the inner axes, which must not make them count as varying.
        nonempty = shapes[shapes.all(1)] if shapes.all(1).any() else shapes
        axis = find_length_axis([int(sizes[0]) if np.ptp(sizes) == 0 else None for sizes in nonempty.T], path)
    return np.ascontiguousarray(shapes[:, axis])


def _get_field_shape(value: Any, path: KeyPath) -> tuple[float, ...]:
    for key in path:
        value = value[key]
    if getattr(value, "ndim", 0):
        return tuple(value.shape)
    if hasattr(value, "ndim") or not hasattr(value, "__len__"):
        number = value.item() if hasattr(value, "item") else value
        return (number if isinstance(number, float) else operator.index(number),)
    if isinstance(value, (list, tuple)) and len(value):
        # Nested lists have inner axes only where their items agree in length.
        item_lengths = set(map(len, value)) if all(isinstance(item, (list, tuple)) for item in value) else set()
        return (len(value), *item_lengths) if len(item_lengths) == 1 else (len(value),)
    return (len(value),)

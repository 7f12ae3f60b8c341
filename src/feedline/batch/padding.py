"""Pad rows to a common shape."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.spec import DefaultLabelFill, Pad
from feedline.tree.arrays import STORAGE_DTYPES, from_storage_array, to_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError

BufferJoiner = Callable[[Sequence[Any], list[int]], Any]

# Rows within both limits are joined with their padding in one call. Wider rows are copied individually.
_MAX_JOINED_ROW_BYTES = 1 << 15
_MAX_JOINED_ROW_LENGTH = 1 << 13


@functools.lru_cache(maxsize=256)
def encode_fill_value(value: Any, dtype: torch.dtype) -> Array:
    number = value.item() if isinstance(value, np.generic) else value
    try:
        fill = torch.tensor(number, dtype=dtype)
        stored_value = fill.item()
        is_inexact = dtype.is_floating_point or dtype.is_complex
        is_representable = (
            math.isfinite(abs(stored_value)) == math.isfinite(abs(number)) if is_inexact else stored_value == number
        )
    except (RuntimeError, OverflowError, TypeError, ValueError):
        is_representable = False
    if not is_representable:
        reason = f"the fill value {value!r} does not fit the field's dtype, {dtype}"
        if isinstance(value, DefaultLabelFill):
            reason += f'; "labels" is padded with {value} by default, so pass Pad(dtype=torch.int64), '
            reason += "or name the field in pad with another fill value"
        raise TreeValidationError(ValueError, reason)
    return to_storage_array(fill)[0]


@functools.lru_cache(maxsize=32)
def _create_padding_buffers(value: Any, dtype: torch.dtype, inner_numel: int, width_bits: int) -> list[memoryview]:
    """Return buffers of `n * inner_numel` fill values, indexed by `n`; or [] if `value` does not fit `dtype`."""
    try:
        item = encode_fill_value(value, dtype).tobytes() * inner_numel
    except TreeValidationError:
        return []
    fill = memoryview(item * (1 << width_bits))
    return [fill[: length * len(item)] for length in range(1 << width_bits)]


def get_padded_shape(shapes: Sequence[Sequence[int]], pad: Pad) -> list[int]:
    """Return the shape to which `pad` extends rows of `shapes`."""
    shape = list(map(max, zip(*shapes)))
    if len(pad.multiples) > len(shape):
        raise TreeValidationError(ValueError, f"multiple_of={pad.multiple_of} has more axes than shape {tuple(shape)}")
    axes = pad.resolve_axes(len(shape))
    multiples = (
        enumerate(pad.multiple_of) if isinstance(pad.multiple_of, tuple) else zip(axes, pad.multiples * len(axes))
    )
    if pad.length is not None:
        check_row_lengths(shapes, pad, lambda _: "a sample")
        shape = [pad.length if axis in axes else size for axis, size in enumerate(shape)]
    for axis, multiple in multiples:
        if pad.length is not None and axis in axes and pad.length % multiple:
            raise TreeValidationError(ValueError, f"length={pad.length} conflicts with multiple_of={pad.multiple_of}")
        shape[axis] += -shape[axis] % multiple
    if pad.has_fixed_other_axes and len(axes) < len(shape):
        ranges = enumerate((min(sizes), max(sizes)) for sizes in zip(*shapes))
        padded_axes = [axis for axis, (low, high) in ranges if low < (high if axis in axes else shape[axis])]
        check_padded_axes(padded_axes, axes, pad)
    return shape


def check_padded_axes(padded_axes: list[int], expected_axes: list[int], pad: Pad) -> None:
    if not set(padded_axes) <= set(expected_axes):
        raise TreeValidationError(
            ValueError,
            f"length and mask apply to axis={pad.axis}, but the axes {padded_axes} of a sample need padding; "
            f"pass axis={padded_axes[0] if len(padded_axes) == 1 else tuple(padded_axes)}",
        )


def check_row_lengths(shapes: Sequence[Sequence[int]], pad: Pad, format_name: Callable[[int], str]) -> None:
    for axis in pad.resolve_axes(len(shapes[0])):
        for index, shape in enumerate(shapes):
            if pad.length is not None and shape[axis] > pad.length:
                raise TreeValidationError(
                    ValueError,
                    f"{format_name(index)} has length {shape[axis]}, which exceeds length={pad.length}; "
                    "raise length, or filter or truncate the samples",
                )


def convert_values(values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Return `values` as `dtype`. Only a floating-point `dtype` may round them."""
    if dtype is None or dtype == values.dtype:
        return values
    if not torch.can_cast(values.dtype, dtype):
        raise TreeValidationError(ValueError, f"dtype={dtype} cannot represent a field of {values.dtype}")
    if dtype is torch.int64 and values.dtype in (torch.uint16, torch.uint32) and is_plain_tensor(values):
        return torch.from_numpy(values.numpy().astype(np.int64))  # torch does not vectorize this conversion
    converted = values.to(dtype)
    if dtype.is_floating_point or dtype.is_complex or np.can_cast(STORAGE_DTYPES[values.dtype], STORAGE_DTYPES[dtype]):
        return converted
    if not np.array_equal(converted.numpy(force=True), values.numpy(force=True)):
        raise TreeValidationError(ValueError, f"dtype={dtype} cannot represent all values of the field")
    return converted


def create_mask(sizes: Array, width: int, side: str) -> Array:
    """Return a bool array of shape `[len(sizes), width]` that is False for padding."""
    dtype = np.min_scalar_type(width)
    positions = np.arange(width, dtype=dtype)
    mask: Array = (positions[::-1].copy() if side == "left" else positions) < sizes.astype(dtype)[:, None]
    return mask


def create_buffer_padder(
    inner_shape: tuple[int, ...], dtype: torch.dtype, pad: Pad, allocator: Allocator
) -> BufferJoiner:
    """Return a function that pads contiguous buffers, where row `i` has shape `(lengths[i], *inner_shape)`."""
    if pad.dtype is not None and pad.dtype != dtype and pad.axis == 0 and len(pad.multiples) == 1:
        return _create_converting_padder(inner_shape, dtype, pad, allocator)
    inner_numel, storage_dtype, multiple = math.prod(inner_shape), STORAGE_DTYPES[dtype], pad.multiples[0]
    max_width = 0
    if inner_numel and len(pad.multiples) == 1 and pad.axis == 0:
        max_width = min(_MAX_JOINED_ROW_BYTES // (inner_numel * dtype.itemsize), _MAX_JOINED_ROW_LENGTH)
    row_slice, padding_slice = (slice(first, None, 2) for first in ((1, 0) if pad.side == "left" else (0, 1)))
    padding_buffers: list[memoryview] = []

    def pad_buffers(rows: Sequence[Any], lengths: list[int]) -> torch.Tensor:
        nonlocal padding_buffers
        if not rows:
            return torch.empty(0, *get_padded_shape([(0, *inner_shape)], pad), dtype=pad.dtype or dtype)
        width = max(lengths)
        width = width + -width % multiple if pad.length is None else get_padded_shape([(width, *inner_shape)], pad)[0]
        if len(padding_buffers) <= width <= max_width and max_width:
            padding_buffers = _create_padding_buffers(pad.value, dtype, inner_numel, width.bit_length())
        if len(padding_buffers) <= width:
            arrays = [
                np.frombuffer(row, storage_dtype).reshape(length, *inner_shape) for row, length in zip(rows, lengths)
            ]
            return pad_arrays(arrays, dtype, pad, allocator)
        buffers: list[Any] = [None] * (2 * len(rows))
        buffers[row_slice] = rows
        buffers[padding_slice] = [padding_buffers[width - length] for length in lengths]
        array = np.ndarray((len(rows), width, *inner_shape), storage_dtype, bytearray().join(buffers))
        return from_storage_array(array, dtype)

    return pad_buffers


def _create_converting_padder(
    inner_shape: tuple[int, ...], dtype: torch.dtype, pad: Pad, allocator: Allocator
) -> BufferJoiner:
    """Pad with zeros in the narrow `dtype`, which the fill value may not fit, and convert the whole batch."""
    pad_with_zeros = create_buffer_padder(inner_shape, dtype, dataclasses.replace(pad, value=0, dtype=None), allocator)

    def pad_buffers(rows: Sequence[Any], lengths: list[int]) -> torch.Tensor:
        padded = convert_values(pad_with_zeros(rows, lengths), pad.dtype)
        if pad.value != 0:
            is_padding = ~create_mask(np.array(lengths), padded.shape[1], pad.side)
            is_padding = is_padding.reshape(is_padding.shape + (1,) * len(inner_shape))
            np.copyto(to_storage_array(padded)[0], encode_fill_value(pad.value, padded.dtype), where=is_padding)
        return padded

    return pad_buffers


def pad_arrays(rows: Sequence[Any], dtype: torch.dtype, pad: Pad, allocator: Allocator) -> torch.Tensor:
    """Pad `rows` on every axis. They must be all arrays of the storage dtype, or all tensors."""
    shapes = [row.shape for row in rows]
    shape = get_padded_shape(shapes, pad)
    on_host = isinstance(rows[0], np.ndarray)
    if pad.dtype is not None and pad.dtype != dtype:
        rows = [convert_values(from_storage_array(row.copy(), dtype) if on_host else row, pad.dtype) for row in rows]
        rows, dtype = [to_storage_array(row)[0] for row in rows] if on_host else rows, pad.dtype
    output: Any = (
        allocator.allocate_array((len(rows), *shape), dtype) if on_host else rows[0].new_empty(len(rows), *shape)
    )
    pad_left = pad.side == "left"
    for index, (row, sizes) in enumerate(zip(rows, shapes)):
        region: tuple[Any, ...] = (index,)
        for size, padded_size in zip(sizes, shape):
            if size < padded_size:
                fill = encode_fill_value(pad.value, dtype)
                margin = slice(padded_size - size) if pad_left else slice(size, None)
                output[(*region, margin)] = fill if on_host else pad.value
            region += (slice(padded_size - size, None) if pad_left else slice(size),)
        output[region] = row
    return from_storage_array(output, dtype) if on_host else output


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is on the CPU, does not require grad and is not a subclass instance."""
    return tensor.is_cpu and not tensor.requires_grad and type(tensor) is torch.Tensor


def pad_concatenated(
    values: torch.Tensor, lengths: list[int], pad: Pad, allocator: Allocator = DEFAULT_ALLOCATOR
) -> torch.Tensor:
    """Pad the rows that are concatenated in `values`, given their `lengths`."""
    if lengths and not is_plain_tensor(values):
        return pad_arrays(values.split(lengths), values.dtype, pad, allocator)
    inner_shape = tuple(values.shape[1:])
    item_bytes = math.prod(inner_shape) * values.itemsize
    data = np.ascontiguousarray(to_storage_array(values)[0]).reshape(-1).view(np.uint8).data
    offsets = [item_bytes * end for end in itertools.accumulate(lengths, initial=0)]
    rows = [data[start:end] for start, end in itertools.pairwise(offsets)]
    padded: torch.Tensor = create_buffer_padder(inner_shape, values.dtype, pad, allocator)(rows, lengths)
    return padded

"""Collate a column of variable-shape rows into a padded tensor or a `Ragged`."""

import math
import struct
from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.batch.added_fields import attach_fields
from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.padding import (
    BufferJoiner,
    check_row_lengths,
    convert_values,
    create_buffer_padder,
    is_plain_tensor,
    pad_arrays,
    pad_concatenated,
)
from feedline.batch.ragged import create_ragged_from_lengths
from feedline.batch.spec import Pad
from feedline.batch.stacking import require_equal
from feedline.tree.arrays import (
    ARRAY_TYPES,
    MAX_AXES,
    STORAGE_DTYPES,
    TORCH_DTYPES,
    are_number_types,
    as_tensor,
    from_storage_array,
    nested_numbers_to_array,
    to_storage_array,
)
from feedline.tree.errors import TreeValidationError, get_type_name
from feedline.tree.traversal import NameFormatter


def is_array_like_column(column: Sequence[Any]) -> bool:
    """Return whether `column` contains arrays or lists of numbers, based on its first non-empty entry."""
    for _ in range(MAX_AXES):
        row = next((row for row in column if not isinstance(row, list) or row), None)
        if not isinstance(row, list):
            return all(isinstance(row, list) for row in column) if row is None else _has_axes(row)
        if not all(isinstance(item, list) for item in row):
            return are_number_types(set(map(type, row)))
        column = row
    return False


def _has_axes(row: Any) -> bool:
    return isinstance(row, ARRAY_TYPES) and row.ndim > 0


def create_buffer_joiner(
    inner_shape: tuple[int, ...], dtype: torch.dtype, pad: Pad | None, allocator: Allocator
) -> BufferJoiner:
    """Return a function that joins contiguous buffers into a padded tensor, or into a `Ragged` if `pad` is None."""

    def join_ragged(rows: Sequence[Any], lengths: list[int]) -> Any:
        shape = (sum(lengths), *inner_shape)
        joined = allocator.join_buffers(rows, math.prod(shape) * dtype.itemsize)
        return create_ragged_from_lengths(
            from_storage_array(np.ndarray(shape, STORAGE_DTYPES[dtype], joined), dtype), lengths
        )

    if pad is None:
        return join_ragged
    pad_buffers = create_buffer_padder(inner_shape, dtype, pad, allocator)
    if not pad.added_keys:
        return pad_buffers
    return lambda rows, lengths: attach_fields(
        pad_buffers(rows, lengths), pad, [(length, *inner_shape) for length in lengths]
    )


def join_rows(
    column: Sequence[Any], pad: Pad | None, format_name: NameFormatter, allocator: Allocator, depth: int = 0
) -> Any:
    first = column[0]
    if countOf(map(type, column), type(first)) == len(column):
        try:
            if type(first) is list and (packed := _pack_lists(column)) is not None:
                return create_buffer_joiner((), packed[1], pad, allocator)(packed[0], list(map(len, column)))
            if type(first) is np.ndarray and first.dtype in TORCH_DTYPES and _differ_in_length_only(column):
                dtype = TORCH_DTYPES[first.dtype]
                return create_buffer_joiner(first.shape[1:], dtype, pad, allocator)(column, list(map(len, column)))
        # Strided arrays, lists of mixed numbers, or an error in which the general path names the sample.
        except (TypeError, BufferError, ValueError, struct.error, TreeValidationError):
            pass
    are_all_tensors = countOf(map(type, column), Tensor) == len(column)
    if not are_all_tensors or len({(row.dtype, row.ndim) for row in column}) > 1:
        column = _convert_rows(column, pad, format_name, depth)
    return _join_tensors(column, pad, format_name, allocator)


def _pack_lists(column: Sequence[list[Any]]) -> tuple[list[bytes], torch.dtype] | None:
    cls = next((type(row[0]) for row in column if row), None)
    if cls is int:
        return [struct.pack(f"{len(row)}q", *row) for row in column], torch.int64
    if cls is float and all(countOf(map(type, row), float) == len(row) for row in column):
        return [struct.pack(f"{len(row)}d", *row) for row in column], torch.float64
    return None


def _differ_in_length_only(column: Sequence[Any]) -> bool:
    first = column[0]
    if not first.ndim or [row.dtype for row in column].count(first.dtype) != len(column):
        return False
    if first.ndim == 1:
        return [row.ndim for row in column].count(1) == len(column)
    return [row.shape[1:] for row in column].count(first.shape[1:]) == len(column)


def _convert_row(row: Any, pad: Pad | None, sample_name: str, depth: int) -> Tensor:
    if isinstance(row, ARRAY_TYPES):
        return row if isinstance(row, Tensor) else as_tensor(row)
    if isinstance(row, (list, tuple)) and depth < MAX_AXES:
        array = nested_numbers_to_array(row)
        if array is not None:
            return as_tensor(array)
        if all(isinstance(item, (list, tuple, *ARRAY_TYPES)) for item in row):
            subrows = [_convert_row(item, pad, sample_name, depth + 1) for item in row]
            if len({(subrow.shape, subrow.dtype) for subrow in subrows}) == 1:
                return torch.stack(subrows)
            if pad is not None and pad.sizes is None and not pad.has_fixed_other_axes:
                inner_pad = Pad(pad.value, pad.side, dtype=pad.dtype)
                padded: Tensor = join_rows(row, inner_pad, lambda _: sample_name, DEFAULT_ALLOCATOR, depth + 1)
                return padded
            raise TreeValidationError(
                ValueError,
                f"{sample_name} has nested rows of different shapes, which requires pad without sizes, length or mask",
            )
    actual = f"a {get_type_name(row)} of non-numeric items" if isinstance(row, (list, tuple)) else get_type_name(row)
    raise TreeValidationError(
        TypeError, f"expected a tensor, an array or a list of numbers, but {sample_name} has {actual}"
    )


def _convert_rows(column: Sequence[Any], pad: Pad | None, format_name: NameFormatter, depth: int) -> list[Tensor]:
    """Convert `column` to tensors of one dtype and rank. Empty rows and lists take the dtype of the other rows."""
    rows = [_convert_row(row, pad, format_name(index), depth) for index, row in enumerate(column)]
    if pad is not None and pad.dtype is not None:
        rows = [convert_values(row, pad.dtype) if row.numel() else row.to(pad.dtype) for row in rows]
    nonempty_indices = [index for index, row in enumerate(rows) if row.shape != (0,)]
    array_indices = [index for index in nonempty_indices or range(len(rows)) if isinstance(column[index], ARRAY_TYPES)]
    if array_indices:
        require_equal(
            [rows[index].dtype for index in array_indices], "dtype", lambda index: format_name(array_indices[index])
        )
        dtype = rows[array_indices[0]].dtype
    else:
        dtype = (
            rows[nonempty_indices[0]].dtype
            if nonempty_indices
            else torch.tensor(np.array(pad.value if pad else 0)).dtype
        )
        for index in nonempty_indices:
            dtypes = {dtype, rows[index].dtype}
            dtype = dtype if len(dtypes) == 1 else torch.promote_types(*dtypes)
    if nonempty_indices:
        require_equal(
            [rows[index].ndim for index in nonempty_indices], "rank", lambda index: format_name(nonempty_indices[index])
        )
    reference_row = rows[nonempty_indices[0] if nonempty_indices else 0]
    for index, row in enumerate(rows):
        if row.shape == (0,):
            rows[index] = reference_row.new_empty(0, *reference_row.shape[1:], dtype=dtype)
        elif row.dtype != dtype:
            rows[index] = row.to(dtype)
            if not ((rows[index].to(row.dtype) == row) | row.isnan()).all():
                raise TreeValidationError(
                    ValueError, f"{format_name(index)} has numbers that the field's dtype, {dtype}, cannot represent"
                )
    return rows


def _join_tensors(rows: Sequence[Tensor], pad: Pad | None, format_name: NameFormatter, allocator: Allocator) -> Any:
    shapes = [row.shape for row in rows]
    if not shapes[0]:
        raise TreeValidationError(TypeError, f"expected rows with at least one axis, but {format_name(0)} has a scalar")
    lengths = [shape[0] for shape in shapes]
    inner_shapes = [shape[1:] for shape in shapes] if len(shapes[0]) > 1 else [()]
    if pad is None:
        require_equal(inner_shapes, "rows of shape", format_name, "; only the first axis of a ragged field may vary")
        return create_ragged_from_lengths(torch.cat(list(rows)), lengths)
    if pad.length is not None:
        check_row_lengths(shapes, pad, format_name)
    if countOf(inner_shapes, inner_shapes[0]) == len(inner_shapes) and rows[0].nbytes < 1 << 14:
        padded = pad_concatenated(torch.cat(list(rows)), lengths, pad, allocator)
    else:
        arrays = [to_storage_array(row)[0] for row in rows] if all(map(is_plain_tensor, rows)) else rows
        padded = pad_arrays(arrays, rows[0].dtype, pad, allocator)
    return attach_fields(padded, pad, shapes)

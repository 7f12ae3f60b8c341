"""Read the rows of a column by memory address.

All chunks of all mapped files share the process's address space, so a byte-indexed view of that space can
gather across chunks and files in one call. Such a view also covers unmapped memory: every address is
bounds-checked against its own buffer before use, and the views are never returned to users.
"""

import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.row_selection import RowSelector
from feedline.storage.buffers import get_data_bytes, get_offsets
from feedline.storage.paging.advice import request_pages
from feedline.storage.rows import create_corruption_error
from feedline.storage.schema import Field, NumericField
from feedline.storage.table import RowLocations, Table
from feedline.tree.arrays import NUMPY_DTYPES, TORCH_DTYPES
from feedline.tree.dtype_names import Array

# Addresses in this module are relative to this one, because NumPy rejects a null pointer.
_BASE_ADDRESS = 64
# Rows up to this size are gathered for many batches at once, because call overhead exceeds the cost of the copy.
MAX_STAGED_ROW_BYTES = 192


def _create_memory_view(address: int, byte_count: int, owner: object = None) -> Array:
    """The view, and any tensor made from it, keeps `owner` alive."""
    interface = {"version": 3, "data": (_BASE_ADDRESS + address, False), "shape": (byte_count,), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


_ADDRESS_SPACE = _create_memory_view(0, 2**62).data


def get_address(buffer: Array) -> int:
    return int(buffer.__array_interface__["data"][0]) - _BASE_ADDRESS


def slice_memory(start_addresses: Sequence[int], stop_addresses: Sequence[int]) -> list[memoryview]:
    address_space = _ADDRESS_SPACE
    return [address_space[start:stop] for start, stop in zip(start_addresses, stop_addresses)]


class _ChunkBuffers:
    """One buffer per chunk, and a view of the memory region that contains them all and keeps them mapped."""

    def __init__(self, buffers: list[Array]) -> None:
        self.byte_counts = np.array([buffer.nbytes for buffer in buffers], np.int64)
        self.addresses = np.array([get_address(buffer) for buffer in buffers], np.int64)
        is_nonempty = self.byte_counts > 0
        starts = self.addresses[is_nonempty]
        region_start = int(starts.min()) if len(starts) else 0
        region_stop = int((starts + self.byte_counts[is_nonempty]).max()) if len(starts) else 0
        self.region = _create_memory_view(region_start, region_stop - region_start, buffers)
        self.region_offsets = self.addresses - region_start


class FixedShapeAccessor:
    """Reads a column whose rows all have the same shape."""

    def __init__(self, table: Table, field: NumericField) -> None:
        self._dtype, self._shape = field.dtype, field.known_shape
        self._row_bytes = math.prod(self._shape) * field.dtype.itemsize
        self._data = _ChunkBuffers([get_data_bytes(chunk) for chunk in table.chunks])
        if (self._data.byte_counts != table.chunk_lengths * self._row_bytes).any():
            raise create_corruption_error()
        self._selector = RowSelector(torch.from_numpy(self._data.region), self._shape, self._dtype)
        self._range_selectors: dict[int, RowSelector] = {}
        # Whether `read_ranges` is faster than reading each row of the ranges.
        self.has_small_rows = self._row_bytes <= 2048

    def get_spans(self, locations: RowLocations) -> tuple[Array, Array]:
        """Return the address of each row, and the size of its first axis."""
        addresses = locations.row_indices * self._row_bytes + self._data.addresses[locations.chunk_indices]
        return addresses, np.full(len(addresses), self._shape[0] if self._shape else 1)

    def get_byte_ranges(self, locations: RowLocations) -> tuple[Array, Array]:
        addresses = self.get_spans(locations)[0]
        return addresses, addresses + self._row_bytes

    def read_batches(
        self, locations: RowLocations, batch_offsets: list[int], allocator: Allocator
    ) -> Iterator[torch.Tensor]:
        return self._gather_batches(self._selector, self._row_bytes, locations, batch_offsets, allocator)

    def read_ranges(
        self, locations: RowLocations, row_count: int, batch_offsets: list[int], allocator: Allocator
    ) -> Iterator[torch.Tensor]:
        """Like `read_batches`, for the `row_count` rows from each location, which must all be in its chunk."""
        if row_count not in self._range_selectors:
            region = torch.from_numpy(self._data.region)
            self._range_selectors[row_count] = RowSelector(region, (row_count, *self._shape), self._dtype)
        selector = self._range_selectors[row_count]
        return self._gather_batches(selector, row_count * self._row_bytes, locations, batch_offsets, allocator)

    def _gather_batches(
        self,
        selector: RowSelector,
        item_bytes: int,
        locations: RowLocations,
        batch_offsets: list[int],
        allocator: Allocator,
    ) -> Iterator[torch.Tensor]:
        byte_offsets = locations.row_indices * self._row_bytes + self._data.region_offsets[locations.chunk_indices]
        batch_bounds = itertools.pairwise(batch_offsets)
        if item_bytes > MAX_STAGED_ROW_BYTES or len(batch_offsets) == 2:
            gather_tensor = selector.gather_tensor
            return (gather_tensor(byte_offsets[start:stop], allocator) for start, stop in batch_bounds)
        rows, dtype = selector.gather_array(byte_offsets, DEFAULT_ALLOCATOR), self._dtype
        tensors = map(torch.from_numpy, (rows[start:stop].copy() for start, stop in batch_bounds))
        return tensors if dtype in NUMPY_DTYPES else (tensor.view(dtype) for tensor in tensors)


class RaggedAccessor:
    """Reads a column of strings, or of arrays whose first axis varies in size."""

    def __init__(self, table: Table, field: Field) -> None:
        self._stride = get_stride_bytes(field)
        offset_arrays = [get_offsets(chunk) for chunk in table.chunks]
        self._offset_dtype = offset_arrays[0].dtype if offset_arrays else np.dtype(np.int64)
        self._offsets = _ChunkBuffers(offset_arrays)
        self._offset_pair_selector = RowSelector(
            torch.from_numpy(self._offsets.region), (2,), TORCH_DTYPES[self._offset_dtype]
        )
        self._first_offsets = np.array([offsets[0] for offsets in offset_arrays], np.int64)
        self._last_offsets = np.array([offsets[-1] for offsets in offset_arrays], np.int64)
        self._data = _ChunkBuffers([get_data_bytes(chunk) for chunk in table.chunks])
        item_counts = self._last_offsets - self._first_offsets
        if self._stride and (item_counts != self._data.byte_counts // self._stride).any():
            raise create_corruption_error()
        self._base_addresses = self._data.addresses - self._first_offsets * self._stride

    def get_spans(self, locations: RowLocations) -> tuple[Array, Array]:
        """Return the address of each row, and the size of its first axis."""
        chunk_indices = locations.chunk_indices
        offset_pairs = self._offset_pair_selector.gather_array(
            locations.row_indices * self._offset_dtype.itemsize + self._offsets.region_offsets[chunk_indices],
            DEFAULT_ALLOCATOR,
        )
        starts, stops = offset_pairs.astype(np.int64, copy=False).T
        if (
            (starts < self._first_offsets[chunk_indices])
            | (stops < starts)
            | (stops > self._last_offsets[chunk_indices])
        ).any():
            raise create_corruption_error()
        return self._base_addresses[chunk_indices] + starts * self._stride, stops - starts

    def get_byte_ranges(self, locations: RowLocations) -> tuple[Array, Array]:
        addresses, lengths = self.get_spans(locations)
        return addresses, addresses + lengths * self._stride

    def get_offset_ranges(self, locations: RowLocations) -> tuple[Array, Array]:
        """Return the bytes that `get_spans` reads."""
        offset_bytes = self._offset_dtype.itemsize
        addresses = locations.row_indices * offset_bytes + self._offsets.addresses[locations.chunk_indices]
        return addresses, addresses + 2 * offset_bytes


def request_row_pages(accessors: Sequence[Any], locations: RowLocations) -> bool:
    """Start to read the pages of these rows, and return whether any was not in the page cache."""

    def request_ranges(ranges: list[tuple[Array, Array]]) -> bool:
        return bool(ranges) and request_pages(*(np.concatenate(ranges, 1) + _BASE_ADDRESS))

    ragged_accessors = [accessor for accessor in accessors if isinstance(accessor, RaggedAccessor)]
    is_cold = request_ranges([accessor.get_offset_ranges(locations) for accessor in ragged_accessors])
    return request_ranges([accessor.get_byte_ranges(locations) for accessor in accessors]) or is_cold


def get_stride_bytes(field: Field) -> int:
    """Return the stride of a value's first axis, in bytes."""
    return math.prod(get_inner_shape(field)) * field.dtype.itemsize if isinstance(field, NumericField) else 1


def get_inner_shape(field: NumericField) -> tuple[int, ...]:
    """Return the shape of a fixed-shape or ragged field without its first axis."""
    return field.known_shape[1:] if field.is_fixed_shape else field.known_shape


def get_column_accessor(table: Table, field: Field) -> Any:
    """Return the cached `FixedShapeAccessor` or `RaggedAccessor` for the single-column `table`."""
    if field not in table.accessor_cache:
        if isinstance(field, NumericField) and field.is_fixed_shape:
            table.accessor_cache[field] = FixedShapeAccessor(table, field)
        else:
            table.accessor_cache[field] = RaggedAccessor(table, field)
    return table.accessor_cache[field]

"""Gather fixed-size rows from a byte buffer, using torch's thread pool."""

import math

import numpy as np
import torch

from feedline.batch.allocators import Allocator
from feedline.batch.background_load import busy_thread_ids
from feedline.tree.arrays import LARGE_BUFFER_BYTES, STORAGE_DTYPES, from_storage_array
from feedline.tree.dtype_names import Array

# From this row size, torch parallelizes within each row, which is slower than parallelizing across rows.
# A longer row is therefore copied as several chunks.
_PARALLEL_COPY_BYTES = 1 << 15
# NumPy allocates its result, and malloc keeps memory of up to this size warm.
_MAX_UNTHREADED_BYTES = 1 << 23


def view_as_blocks(buffer: memoryview, block_bytes: int) -> Array:
    """Return an array whose item `i` is the `block_bytes` bytes from byte `i` of `buffer`."""
    return np.ndarray(len(buffer) - block_bytes + 1, f"V{block_bytes}", buffer, 0, (1,))


class RowSelector:
    """Gathers rows of `shape` and `dtype` at arbitrary byte offsets of the 1-D `uint8` tensor `buffer`."""

    def __init__(self, buffer: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        self._row_bytes = row_bytes = math.prod(shape) * dtype.itemsize
        min_chunk_count = -(-row_bytes // (_PARALLEL_COPY_BYTES - 1))
        chunk_counts = range(min_chunk_count, 8 * min_chunk_count)
        chunk_sizes = (row_bytes // count for count in chunk_counts if count and row_bytes % count == 0)
        self._chunk_bytes = next(chunk_sizes, _PARALLEL_COPY_BYTES - 1)
        self._chunk_offsets = np.arange(0, row_bytes, self._chunk_bytes)
        self._buffer, self._fits_numpy = buffer, len(buffer) * row_bytes < 2**62  # its limit on overlapping rows
        self._chunks = buffer.as_strided((max(len(buffer) - self._chunk_bytes + 1, 0), self._chunk_bytes), (1, 1))
        # If a row is a single chunk, a byte view in the row's shape, so that the result needs only a dtype view.
        is_single_chunk = bool(shape) and row_bytes == self._chunk_bytes
        self._rows = self._chunks.unflatten(1, (*shape[:-1], -1)) if is_single_chunk else None

    def gather_array(self, offsets: Array, allocator: Allocator) -> Array:
        output = allocator.allocate_array((len(offsets), *self._shape), self._dtype)
        if not output.size:
            return output
        if self._row_bytes % self._chunk_bytes:  # the row size has no suitable divisor
            for row, offset in zip(output.reshape(len(output), -1).view(np.uint8), offsets.tolist()):
                row[:] = self._buffer.numpy()[offset : offset + self._row_bytes]
            return output
        if self._row_bytes > self._chunk_bytes:
            offsets = (offsets[:, None] + self._chunk_offsets).ravel()
        output_chunks = torch.from_numpy(np.ndarray((len(offsets), self._chunk_bytes), np.uint8, output))
        torch.index_select(self._chunks, 0, torch.from_numpy(offsets), out=output_chunks)
        return output

    def _gather_on_this_thread(self, offsets: Array) -> Array:
        rows = view_as_blocks(self._buffer.numpy().data, self._row_bytes)[offsets]
        return rows.view(STORAGE_DTYPES[self._dtype]).reshape(len(offsets), *self._shape)

    def gather_tensor(self, offsets: Array, allocator: Allocator) -> torch.Tensor:
        if busy_thread_ids and self._fits_numpy and 0 < len(offsets) * self._row_bytes <= _MAX_UNTHREADED_BYTES:
            return from_storage_array(self._gather_on_this_thread(offsets), self._dtype)
        if self._rows is None or not 0 < len(offsets) * self._row_bytes < LARGE_BUFFER_BYTES:
            return from_storage_array(self.gather_array(offsets, allocator), self._dtype)
        rows: torch.Tensor = self._rows.index_select(0, torch.from_numpy(offsets))
        return rows if self._dtype is torch.uint8 else rows.view(self._dtype)

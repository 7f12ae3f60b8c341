"""Read rows of segments. Many batches are laid out at once, and each is converted and filled as it is yielded."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.batch.allocators import Allocator, BufferPool
from feedline.sampling.ranges import concatenate_ranges
from feedline.storage.addresses import get_address, slice_memory
from feedline.storage.row_loader import RowLoader
from feedline.storage.source_reader import read_bounded_groups
from feedline.storage.spans import copy_spans
from feedline.storage.store import Store
from feedline.storage.table import RowLocations, Table
from feedline.tree.arrays import LARGE_BUFFER_BYTES, STORAGE_DTYPES, TORCH_DTYPES, from_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, format_path
from feedline.views.pack_fields import RowColumn

# Consecutive batches with up to this many tokens are laid out together, and this many bytes of them are staged.
_GROUP_TOKENS, _GROUP_BYTES = 1 << 19, 1 << 22
# From this mean size, segments that need no conversion are copied straight into each batch.
_MIN_DIRECT_SEGMENT_BYTES = 768
# Below this size, taking a buffer from a pool costs about as much as filling it.
_MIN_POOLED_BYTES = 2 * LARGE_BUFFER_BYTES


class SampleSpans:
    """Looks up the addresses and lengths of the samples at `indices`, once for each stored field."""

    def __init__(self, store: Store, indices: Array) -> None:
        self.indices, self._rows = indices, store.get_table_rows(indices)
        # The table keeps the addresses valid.
        self._located_table: tuple[Table, RowLocations] | None = None
        self._spans: dict[KeyPath, tuple[Array, Array]] = {}

    def get_spans(self, column: RowColumn) -> tuple[Array, Array]:
        if column.path not in self._spans:
            if self._located_table is None:
                table = column.loader.load_table(self._rows)
                self._located_table = table, table.locate_rows(self._rows)
            self._spans[column.path] = column.get_spans(*self._located_table)
        return self._spans[column.path]


class Segments(NamedTuple):
    """The number of segments in each row, and each segment's sample, first token in that sample, and length.

    A segment that ends one token past its sample's end includes the `eos` token.
    """

    counts: Array
    samples: SampleSpans
    starts: Array
    lengths: Array


class SegmentReader:
    """`columns` has the keys of a batch, with None for the generated ones. `masks` are only checked."""

    def __init__(
        self,
        length: int,
        loader: RowLoader,
        locate_segments: Callable[[Array], Segments],
        columns: dict[Hashable, RowColumn | None],
        masks: list[RowColumn],
        allocator: Allocator,
    ) -> None:
        self._length, self._loader, self._locate_segments = length, loader, locate_segments
        self._columns, self._masks, self._allocator = columns, masks, allocator
        # Page faults on new staging memory would cost more than all the copies.
        self._staging_pool = BufferPool(batch_capacity=2)
        converted = [column for column in columns.values() if column and column.dtype != column.stored_field.dtype]
        strides = {column.path: column.stride for column in converted}
        self._max_group_rows = min(_GROUP_TOKENS, _GROUP_BYTES // max(sum(strides.values()), 1)) // length

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        rows = indices.astype(np.int64, copy=False)
        return read_bounded_groups(self._loader, self._read_group, rows, batch_offsets, self._max_group_rows)

    def _read_group(self, rows: Array, batch_offsets: list[int]) -> Iterator[dict[Hashable, torch.Tensor]]:
        self._staging_pool.begin_batch()
        segments, allocator = self._locate_segments(rows), self._allocator
        group = _BatchGroup(self._length, segments, batch_offsets, self._staging_pool)
        for mask in self._masks:
            group.check_mask(mask)
        iter_ids = {"position_ids": group.iter_position_ids, "segment_ids": group.iter_segment_ids}
        tensor_iterators = [
            group.iter_column(column, allocator) if column else iter_ids[str(key)](allocator)
            for key, column in self._columns.items()
        ]
        return map(dict, map(zip, itertools.repeat(list(self._columns)), zip(*tensor_iterators)))


class _BatchGroup:
    """The layout of consecutive batches. An offset counts tokens from the start of the first batch."""

    def __init__(self, length: int, segments: Segments, batch_offsets: list[int], staging_allocator: Allocator) -> None:
        self._segments, self._length, self._staging_allocator = segments, length, staging_allocator
        counts, lengths = segments.counts, segments.lengths
        self._token_count = len(counts) * length
        self._batch_bounds = [offset * length for offset in batch_offsets]
        row_starts, last_segments = np.arange(0, self._token_count, length), counts.cumsum() - 1
        ends = lengths.cumsum()
        row_ends = ends[last_segments]
        row_token_counts = row_ends.copy()
        row_token_counts[1:] -= row_ends[:-1]
        self._offsets_in_row = ends - lengths - (row_ends - row_token_counts).repeat(counts)
        self._offsets = self._offsets_in_row + row_starts.repeat(counts)
        self._padding_offsets = concatenate_ranges(row_starts + row_token_counts, length - row_token_counts)
        self._padded_lengths = lengths.copy()
        self._padded_lengths[last_segments] += length - row_token_counts
        self._spans: dict[KeyPath, tuple[Array, Array, Array]] = {}
        self._staged_values: dict[KeyPath, Array] = {}

    def _split_by_batch(self, offsets: Array) -> list[Array]:
        """Return each batch's part of the ascending `offsets`, counted from its own start."""
        if len(self._batch_bounds) == 2:
            return [offsets]
        bounds = offsets.searchsorted(self._batch_bounds)
        offsets = offsets - np.repeat(self._batch_bounds[:-1], np.diff(bounds))
        return [offsets[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]

    def _get_spans(self, column: RowColumn) -> tuple[Array, Array, Array]:
        """Return the address and size in bytes of each segment's stored tokens, and the offsets of the `eos` tokens."""
        if column.path not in self._spans:
            _, samples, starts, lengths = self._segments
            addresses, sample_lengths = samples.get_spans(column)
            stored_lengths = np.minimum(sample_lengths - starts, lengths)
            if (lengths - stored_lengths).max(initial=0) > (column.eos is not None):
                raise ValueError(f"the lengths of {format_path('sample', column.path)} changed after rows were planned")
            eos_offsets = (self._offsets + stored_lengths)[stored_lengths < lengths]
            self._spans[column.path] = addresses + starts * column.stride, stored_lengths * column.stride, eos_offsets
        return self._spans[column.path]

    def _stage_values(self, column: RowColumn) -> Array:
        """Return the stored values of all batches, with zeros for padding and `eos`."""
        if column.path not in self._staged_values:
            addresses, byte_counts, eos_offsets = self._get_spans(column)
            shape = (self._token_count, *column.inner_shape)
            values = self._staging_allocator.allocate_array(shape, column.stored_field.dtype)
            copy_spans(values, self._offsets * column.stride, addresses, byte_counts)
            values[self._padding_offsets] = values[eos_offsets] = 0
            self._staged_values[column.path] = values
        return self._staged_values[column.path]

    def _iter_direct_reads(self, column: RowColumn, allocator: Allocator) -> Iterator[Array]:
        """Join each segment's stored tokens and, if `eos` or padding follows them, as many fill values."""
        addresses, byte_counts, _ = self._get_spans(column)
        spans = np.empty((2, len(addresses), 2), np.int64)
        spans[0, :, 0], spans[0, :, 1] = addresses, get_address(column.padding)
        spans[1, :, 0], spans[1, :, 1] = byte_counts, self._padded_lengths * column.stride - byte_counts
        starts, sizes = spans.reshape(2, -1).compress(spans[1].ravel() > 0, 1)
        bounds = (sizes.cumsum() - sizes).searchsorted([bound * column.stride for bound in self._batch_bounds]).tolist()
        stops, starts = (starts + sizes).tolist(), starts.tolist()
        for (first, last), (start, stop) in zip(itertools.pairwise(bounds), itertools.pairwise(self._batch_bounds)):
            buffers = slice_memory(starts[first:last], stops[first:last])
            buffer = allocator.join_buffers(buffers, (stop - start) * column.stride)
            yield np.ndarray((stop - start, *column.inner_shape), column.padding.dtype, buffer)

    def _iter_copies(self, values: Array, dtype: torch.dtype, allocator: Allocator) -> Iterator[Array]:
        storage_dtype, max_small_size = STORAGE_DTYPES[dtype], _MIN_POOLED_BYTES // dtype.itemsize
        for start, stop in itertools.pairwise(self._batch_bounds):
            if (batch_values := values[start:stop]).size < max_small_size:
                yield batch_values.astype(storage_dtype)
            else:
                output = allocator.allocate_array(batch_values.shape, dtype)
                output[...] = batch_values
                yield output

    def iter_column(self, column: RowColumn, allocator: Allocator) -> Iterator[torch.Tensor]:
        max_staged_bytes = min(_MIN_DIRECT_SEGMENT_BYTES * len(self._offsets), _GROUP_BYTES)
        is_large = self._token_count * column.stride > max_staged_bytes
        if is_direct := is_large and column.dtype == column.stored_field.dtype:
            outputs = self._iter_direct_reads(column, allocator)
        else:
            values = self._stage_values(column)
            values = values if column.is_widening else column.convert_values(values)
            outputs = self._iter_copies(values, column.dtype, allocator)
        pad = column.pad if not is_direct and column.pad.any() else None
        fills = (self._padding_offsets, pad), (self._get_spans(column)[2], column.eos), (self._offsets, column.first)
        for offsets, value in fills:
            if value is not None and len(offsets):
                outputs = map(_fill_tokens, outputs, self._split_by_batch(offsets), itertools.repeat(value))
        return self._iter_tensors(outputs, column.dtype, column.inner_shape)

    def _iter_tensors(
        self, outputs: Iterator[Array], dtype: torch.dtype, inner_shape: tuple[int, ...] = ()
    ) -> Iterator[torch.Tensor]:
        length = self._length
        for output in outputs:
            yield from_storage_array(output.reshape(len(output) // length, length, *inner_shape), dtype)

    def check_mask(self, column: RowColumn) -> None:
        is_masked = self._stage_values(column) == 0
        is_masked[self._padding_offsets] = False
        if is_masked.any():
            segment = self._offsets.searchsorted(is_masked.nonzero()[0][0], "right") - 1
            raise ValueError(
                f"{format_path('sample', column.path)} of sample {self._segments.samples.indices[segment]} has zeros, "
                "but packed rows have no attention mask; tokenize without padding"
            )

    def iter_position_ids(self, allocator: Allocator) -> Iterator[torch.Tensor]:
        length = self._length
        ids = self._staging_allocator.allocate_array([self._token_count], TORCH_DTYPES[np.min_scalar_type(length - 1)])
        segment_starts = self._offsets_in_row.astype(ids.dtype).repeat(self._padded_lengths)
        np.subtract(np.arange(length, dtype=ids.dtype), segment_starts.reshape(-1, length), out=ids.reshape(-1, length))
        ids[self._padding_offsets] = 0
        return self._iter_tensors(self._iter_copies(ids, torch.int64, allocator), torch.int64)

    def iter_segment_ids(self, allocator: Allocator) -> Iterator[torch.Tensor]:
        counts = self._segments.counts
        ids = concatenate_ranges(np.ones_like(counts), counts).astype(np.min_scalar_type(counts.max(initial=0)))
        ids = ids.repeat(self._padded_lengths)
        ids[self._padding_offsets] = 0
        return self._iter_tensors(self._iter_copies(ids, torch.int64, allocator), torch.int64)


def _fill_tokens(output: Array, offsets: Array, value: Array) -> Array:
    output[offsets] = value
    return output

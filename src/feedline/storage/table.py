"""A sequence of Arrow chunks with one schema, indexed by row."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.storage.schema import Field
from feedline.tree.dtype_names import Array


class RowLocations(NamedTuple):
    """The chunk of each row (a scalar if the table has one chunk), and the row's index within that chunk."""

    chunk_indices: Any
    row_indices: Array


class Block(NamedTuple):
    """A chunk or a slice of one, and the index of its first row in the table."""

    first_row: int
    array: Any


class RangeIndex:
    """Finds rows among consecutive ranges. `offsets` has the first row of each, followed by the end of the last."""

    def __init__(self, offsets: Array, max_bucket_count: int = 1 << 16) -> None:
        self._stops, self._bucket_ranges = offsets[1:], None
        # A bucket of `2**shift` rows overlaps at most two ranges, so a lookup and a comparison replace a binary search.
        self._shift = shift = int(np.diff(offsets[:-1]).min(initial=2**40)).bit_length() - 1
        if shift >= 0 and offsets[-1] >> shift <= max_bucket_count:
            self._bucket_ranges = np.searchsorted(self._stops, np.arange(0, offsets[-1], 1 << shift), "right")

    def find_ranges(self, rows: Array) -> Array:
        if self._bucket_ranges is None:
            return np.searchsorted(self._stops, rows, "right")
        indices: Array = self._bucket_ranges.take(rows >> self._shift)
        indices += rows >= self._stops.take(indices)
        return indices


class Table:
    """A table of some blocks of a split keeps their row numbers, so it has gaps. Only rows that it has may be read."""

    def __init__(self, chunks: list[Any], chunk_offsets: list[int] | None = None) -> None:
        self.chunks = chunks
        # The first row of each chunk, followed by the end of the last.
        self.chunk_offsets = chunk_offsets or list(itertools.accumulate(map(len, chunks), initial=0))
        self._columns: dict[str, Table] = {}
        # The results of `addresses.get_column_accessor`, by field.
        self.accessor_cache: dict[Field, Any] = {}

    @classmethod
    def from_blocks(cls, blocks: Iterable[tuple[int, Any]]) -> "Table":
        """`blocks` are in ascending order, and do not overlap."""
        first_rows, chunks = map(list, zip(*blocks)) if (blocks := list(blocks)) else ([], [])
        return cls(chunks, [*first_rows, first_rows[-1] + len(chunks[-1])] if chunks else None)

    def __iter__(self) -> Iterator[Block]:
        return map(Block, self.chunk_offsets, self.chunks)

    @property
    def row_count(self) -> int:
        return self.chunk_offsets[-1]

    @functools.cached_property
    def chunk_lengths(self) -> Array:
        return np.array(list(map(len, self.chunks)), np.int64)

    @functools.cached_property
    def _offset_array(self) -> Array:
        return np.array(self.chunk_offsets)

    @functools.cached_property
    def _range_index(self) -> RangeIndex:
        has_gaps = self.chunk_lengths.sum() < self.row_count  # it is then too short-lived for a large index
        return RangeIndex(self._offset_array, 1 << 12 if has_gaps else 1 << 16)

    def get_column(self, name: str) -> "Table":
        if name not in self._columns:
            self._columns[name] = Table([chunk.field(name) for chunk in self.chunks], self.chunk_offsets)
        return self._columns[name]

    def get_nested_column(self, names: Iterable[str]) -> "Table":
        return functools.reduce(Table.get_column, names, self)

    def locate_rows(self, rows: Array) -> RowLocations:
        if len(self.chunks) == 1:
            return RowLocations(0, rows - self.chunk_offsets[0] if self.chunk_offsets[0] else rows)
        chunk_indices = self._range_index.find_ranges(rows)
        return RowLocations(chunk_indices, rows - self._offset_array.take(chunk_indices))

    def count_present_rows(self, rows: Array) -> int:
        """Return how many of `rows` come before the first one that this table lacks."""
        if not self.chunks:
            return 0
        chunk_indices = self._range_index.find_ranges(np.minimum(rows, self.row_count - 1))
        row_indices = rows - self._offset_array.take(chunk_indices)
        return count_leading_true((row_indices >= 0) & (row_indices < self.chunk_lengths.take(chunk_indices)))

    def slice_rows(self, start: int, stop: int) -> Iterator[Block]:
        """Yield the part of each chunk that is in the range of rows from `start` to `stop`."""
        offsets = self.chunk_offsets
        for index in range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)):
            first_row, chunk = max(start, offsets[index]), self.chunks[index]
            is_whole = first_row == offsets[index] and stop - first_row >= len(chunk)
            yield Block(first_row, chunk if is_whole else chunk.slice(first_row - offsets[index], stop - first_row))

    def create_row_reader(self, field: Field) -> Callable[[int], Any]:
        from feedline.storage.rows import RowReader, create_row_reader  # it imports torch

        chunk_readers: list[RowReader | None] = [None] * len(self.chunks)
        chunk_offsets, chunks = self.chunk_offsets, self.chunks

        def read_row(row: int) -> Any:
            chunk_index = bisect.bisect_right(chunk_offsets, row) - 1
            reader = chunk_readers[chunk_index]
            if reader is None:
                reader = chunk_readers[chunk_index] = create_row_reader(chunks[chunk_index], field)
            return reader(row - chunk_offsets[chunk_index])

        return read_row


def count_leading_true(mask: Array) -> int:
    return len(mask) if mask.all() else int(mask.argmin())

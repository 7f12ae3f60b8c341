"""Read the lengths of some rows of a column, without reading their values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.batch.allocators import DEFAULT_ALLOCATOR
from feedline.sources.lengths import to_array_index
from feedline.storage.addresses import get_column_accessor
from feedline.storage.buffers import get_offsets
from feedline.storage.derived.columns import ColumnPath
from feedline.storage.rows import create_corruption_error
from feedline.storage.schema import NumericField
from feedline.storage.source import SplitSource
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array


@dataclasses.dataclass(frozen=True)
class ColumnLengthReader:
    """A `LengthReader` for the size of each row's first axis in the column `path`, or its value if it is a scalar.

    `get_table_rows` maps indices to rows of the table, and a slice to itself if they are the same.
    """

    source: SplitSource
    path: ColumnPath
    field: NumericField
    get_table_rows: Callable[[Any], Any]

    def __call__(self, indices: Array | range) -> Array:
        if self.field.is_fixed_shape and self.field.shape:
            return np.full(len(indices), self.field.shape[0], np.int64)
        if not len(indices):
            return np.empty(0, np.int64)
        rows = self.get_table_rows(to_array_index(indices))
        if isinstance(rows, slice):
            if self.field.shape and self.source.is_mapped:
                return _read_consecutive_lengths(self.source.table.get_nested_column(self.path), rows.start, rows.stop)
            rows = np.arange(rows.start, rows.stop)
        if self.source.is_mapped:
            return self._read_lengths(self.source.table, rows)
        if (lengths := self.source.read_stored_lengths(self.path, rows)) is not None:
            return lengths
        is_float = not self.field.shape and self.field.dtype.is_floating_point
        lengths, order = np.empty(len(rows), np.float64 if is_float else np.int64), rows.argsort()
        sorted_rows = rows[order]
        for table in self.source.iter_tables(rows):
            start, stop = sorted_rows.searchsorted([table.chunk_offsets[0], table.row_count])
            lengths[order[start:stop]] = self._read_lengths(table, sorted_rows[start:stop])
        return lengths

    def _read_lengths(self, table: Table, rows: Array) -> Array:
        column = table.get_nested_column(self.path)
        accessor, locations = get_column_accessor(column, self.field), column.locate_rows(rows)
        if self.field.shape:
            return np.asarray(accessor.get_spans(locations)[1])
        values = next(accessor.read_batches(locations, [0, len(rows)], DEFAULT_ALLOCATOR))
        return np.asarray(values.double()) if values.is_floating_point() else np.asarray(values).astype(np.int64)


def _read_consecutive_lengths(table: Table, start: int, stop: int) -> Array:
    lengths = np.empty(stop - start, np.int64)
    for first_row, chunk in table.slice_rows(start, stop):
        offsets = get_offsets(chunk)
        np.subtract(offsets[1:], offsets[:-1], out=lengths[first_row - start : first_row - start + len(chunk)])
    if lengths.min() < 0:
        raise create_corruption_error()
    return lengths

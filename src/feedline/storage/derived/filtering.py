"""`Store.filter`: the rows of a split that satisfy a condition."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.sources.fingerprints import compute_digest
from feedline.sources.indices import compress_indices, decompress_indices
from feedline.storage.buffers import get_valid_mask
from feedline.storage.derived.base import (
    DerivedSource,
    RowMask,
    Selection,
    find_distinct_values,
    select_discontinuities,
)
from feedline.storage.derived.columns import ColumnPath
from feedline.storage.paging.base import RowRange
from feedline.storage.schema import Field, RecordField
from feedline.storage.splits import SplitSource
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array


class FilteredSource(DerivedSource):
    """`compute_mask` is called once, on first use, and returns a boolean for each row of `selection`.

    Unless `is_picklable`, it is left out of a pickle: a function may be a lambda, or hold a model.
    """

    def __init__(self, selection: Selection, compute_mask: Callable[[], Array], is_picklable: bool) -> None:
        self._selection, self._parent, self._is_picklable = selection, selection.source, is_picklable
        self._compute_mask: Callable[[], Array] | None = compute_mask
        self._compressed_indices: tuple[bool, Array] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({} if self._is_picklable else {"_compute_mask": None})

    def _get_mask_indices(self) -> Array:
        """Return the indices of the rows of `_selection` that satisfy the condition."""
        if self._compressed_indices is None:
            if self._compute_mask is None:
                raise ValueError(
                    "the filter's function was not evaluated on this split before the store was pickled; "
                    "select the split first"
                )
            self._compressed_indices = compress_indices(np.flatnonzero(self._compute_mask()))
        return decompress_indices(self._compressed_indices)

    @functools.cached_property
    def row_indices(self) -> Array:  # type: ignore[override]
        indices, rows = self._get_mask_indices(), self._selection.get_table_rows()
        return indices if rows is None else rows[indices]

    @functools.cached_property
    def row_count(self) -> int:  # type: ignore[override]
        return len(self.row_indices)

    @functools.cached_property
    def field(self) -> Field:  # type: ignore[override]
        field, rows = self._selection.field, self.row_indices
        row_mask = RowMask.from_rows(rows, self.table_row_count)
        remaining_paths = set(_iter_nullable_paths(field))
        for table in self._parent.iter_tables(rows) if remaining_paths else ():
            remaining_paths -= {path for path in remaining_paths if _has_null(table.get_nested_column(path), row_mask)}
            if not remaining_paths:
                break
        return _narrow_nullability(field, remaining_paths)

    def _map_table(self) -> Table:
        return self._parent.table

    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]:
        return self._parent.load_ranges(ranges)

    def read_stored_lengths(self, path: ColumnPath, rows: Array) -> Array | None:
        return self._parent.read_stored_lengths(path, rows)

    def get_fingerprint(self) -> str:
        return compute_digest(self._parent.get_fingerprint(), "filter", self.row_indices)

    @property
    def parents(self) -> list[SplitSource]:
        return [self._parent]

    def find_distinct_values(self, path: ColumnPath) -> set[Any]:
        return find_distinct_values(self._parent, path)

    def find_discontinuities(self) -> Array:
        return select_discontinuities(self._selection.find_discontinuities(), self._get_mask_indices())


def _iter_nullable_paths(field: Field, path: ColumnPath = ()) -> Iterator[ColumnPath]:
    if field.nullable and type(field) is not Field:
        yield path
    for name, child in field.fields.items() if isinstance(field, RecordField) else ():
        yield from _iter_nullable_paths(child, (*path, name))


def _has_null(column: Table, row_mask: RowMask) -> bool:
    return any(
        chunk.null_count and (row_mask.get_slice(first_row, len(chunk)) & ~get_valid_mask(chunk)).any()
        for first_row, chunk in column
    )


def _narrow_nullability(field: Field, complete_paths: set[ColumnPath], path: ColumnPath = ()) -> Field:
    """Return `field`, in which the columns at `complete_paths` are not nullable, unless an ancestor still is."""
    if path in complete_paths:
        field = dataclasses.replace(field, nullable=False)
    if field.nullable or not isinstance(field, RecordField):
        return field
    children = {name: _narrow_nullability(child, complete_paths, (*path, name)) for name, child in field.fields.items()}
    return dataclasses.replace(field, fields=children)

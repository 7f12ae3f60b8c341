"""Several splits as one table, which shares their chunks."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.sampling.ranges import group_positions
from feedline.sources.fingerprints import compute_digest
from feedline.storage.derived.base import DerivedSource, Selection, find_distinct_values
from feedline.storage.derived.columns import ColumnPath, create_cast_function, find_column_field, get_column_path
from feedline.storage.derived.reconciling import unify_schemas
from feedline.storage.layout import get_arrow_type
from feedline.storage.paging.base import RowRange
from feedline.storage.schema import NumericField, RecordField, renumber_tuple_columns
from feedline.storage.splits import SplitSource
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError, raise_with_path


class ConcatPart(NamedTuple):
    """`selection` has the number types of the concatenation. `original` is the `Store` that it was made from."""

    selection: Selection
    original: Any
    all_splits: list[SplitSource]


class ConcatenatedSource(DerivedSource):
    def __init__(self, parts: Sequence[ConcatPart]) -> None:
        self.field = unify_schemas([part.selection.field for part in parts])
        self.row_count = sum(part.selection.row_count for part in parts)
        # Each part's length, with its fingerprint or else the store that has it.
        self._fingerprint_parts: list[tuple[int, Any]] = []
        self._selections: list[Selection] = []
        self._part_splits: list[list[SplitSource]] = []
        for selection, store, all_splits in parts:
            source, is_whole = selection.source, selection.subset_indices is None and not selection.field_selections
            # Otherwise `a + b + c + ...` would nest beyond the recursion limit.
            if isinstance(source, ConcatenatedSource) and is_whole and len(all_splits) == 1:
                self._selections += source._selections
                self._part_splits += source._part_splits
                self._fingerprint_parts.append((len(store), store.get_fingerprint()))
            else:
                self._selections.append(selection)
                self._part_splits.append(all_splits)
                self._fingerprint_parts.append((len(store), store))

    @property
    def parents(self) -> list[SplitSource]:
        return [selection.source for selection in self._selections]

    @functools.cached_property
    def row_indices(self) -> Array | None:  # type: ignore[override]
        part_rows = [selection.get_table_rows() for selection in self._selections]
        if all(rows is None for rows in part_rows):
            return None
        sizes = [selection.source.table_row_count for selection in self._selections]
        parts = zip(part_rows, sizes, np.cumsum([0, *sizes]))
        return np.concatenate([offset + (np.arange(size) if rows is None else rows) for rows, size, offset in parts])

    def _map_table(self) -> Table:
        parts = [(selection.field, selection.source.table.chunks) for selection in self._selections]
        chunks = [chunk for _, part_chunks in parts for chunk in part_chunks]
        if all(field == self.field for field, _ in parts) and all(chunk.type == chunks[0].type for chunk in chunks):
            return Table(chunks)
        # The numbers already agree, so these casts share the values, and create at most offsets.
        casts = [(create_cast_function(field, self.field), part_chunks) for field, part_chunks in parts]
        try:
            return Table([cast_chunk(chunk) for cast_chunk, part_chunks in casts for chunk in part_chunks])
        except TreeValidationError as error:
            raise_with_path(error, "sample")

    @functools.cached_property
    def _part_offsets(self) -> Array:
        return np.cumsum([0, *(parent.table_row_count for parent in self.parents)])

    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]:
        """A range is within one block, and so within one part."""
        if self.is_mapped:
            return super().load_ranges(ranges)
        bounds, tables = np.array(ranges), {}
        for part_index, positions in group_positions(self._part_offsets[1:].searchsorted(bounds[:, 0], "right")):
            selection, offset = self._selections[part_index], int(self._part_offsets[part_index])
            cast_chunk = create_cast_function(selection.field, self.field)
            stored_type = get_arrow_type(self.field) if selection.field == self.field else None
            part_tables = selection.source.load_ranges((bounds[positions] - offset).tolist())
            for position, table in zip(positions.tolist(), part_tables):
                try:
                    chunks = [chunk if chunk.type == stored_type else cast_chunk(chunk) for chunk in table.chunks]
                except TreeValidationError as error:
                    raise_with_path(error, "sample")
                tables[position] = Table(chunks, [offset + row for row in table.chunk_offsets])
        return [tables[position] for position in range(len(ranges))]

    def read_stored_lengths(self, path: ColumnPath, rows: Array) -> Array | None:
        lengths, field = None, find_column_field(self.field, path)
        for part_index, positions in group_positions(self._part_offsets[1:].searchsorted(rows, "right")):
            selection = self._selections[part_index]
            has_same_names = renumber_tuple_columns(selection.field) == selection.field
            part_field = find_column_field(selection.field, path) if has_same_names else None
            if not isinstance(field, NumericField) or not isinstance(part_field, NumericField):
                return None
            part_lengths: Array | None
            if part_field.is_fixed_shape and part_field.shape:
                part_lengths = np.full(len(positions), part_field.shape[0])
            else:
                part_lengths = selection.source.read_stored_lengths(
                    path, rows[positions] - self._part_offsets[part_index]
                )
            if part_lengths is None:
                return None
            lengths = np.empty(len(rows), part_lengths.dtype) if lengths is None else lengths
            lengths[positions] = part_lengths
        return lengths

    def get_fingerprint(self) -> str:
        """Equal to that of torch's `ConcatDataset` of the same stores, so that either loads the other's checkpoints."""
        parts = self._fingerprint_parts
        return compute_digest(
            [(size, part if isinstance(part, str) else part.get_fingerprint()) for size, part in parts]
        )

    def find_distinct_values(self, path: ColumnPath) -> set[Any]:
        keys, field = [], self.field
        for name in path:
            assert isinstance(field, RecordField)
            if name not in field.fields:
                return {None}
            keys.append(dict(zip(field.fields, field))[name])
            field = field.fields[name]
        values: set[Any] = set()
        for selection, all_splits in zip(self._selections, self._part_splits):
            try:
                part_path = get_column_path(selection.field, tuple(keys))
            except KeyError:
                values.add(None)
            else:
                values.update(*(find_distinct_values(source, part_path) for source in all_splits))
        return values

    def find_discontinuities(self) -> Array:
        parts = [selection.find_discontinuities() for selection in self._selections]
        for is_discontinuous in parts:
            is_discontinuous[:1] = True
        return np.concatenate(parts)

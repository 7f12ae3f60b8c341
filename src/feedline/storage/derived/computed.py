"""A split in which some columns are computed from those of its parent, row for row."""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.sources.fingerprints import compute_digest
from feedline.storage.derived.base import DerivedSource, RowMask, Selection, find_discontinuities, find_distinct_values
from feedline.storage.derived.columns import (
    ColumnPath,
    convert_to_stored_layout,
    format_column,
    get_column_array,
    get_column_field,
    iter_blocks,
    replace_arrays,
)
from feedline.storage.derived.scratch import ScratchFile
from feedline.storage.paging.base import RowRange
from feedline.storage.schema import Field
from feedline.storage.splits import SplitSource
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError, raise_with_path


class ComputedColumn(NamedTuple):
    """`compute_array` takes one array for each input. It returns None if the existing array needs no change."""

    path: ColumnPath
    input_paths: list[ColumnPath]
    compute_array: Callable[..., Any]


class ColumnPlan(NamedTuple):
    field: Field
    columns: list[ComputedColumn]


class ColumnOperation(abc.ABC):
    """The picklable arguments of a view, which apply to each split."""

    @abc.abstractmethod
    def create_plan(self, field: Field) -> ColumnPlan:
        """Return the schema and the computed columns for a split with the schema `field`."""

    @abc.abstractmethod
    def get_fingerprint_parts(self) -> tuple[Any, ...]:
        """Return what distinguishes the result's fingerprint from the parent's, or () if they are equal."""

    def map_distinct_values(self, path: ColumnPath, values: set[Any]) -> set[Any]:
        """Return the distinct values of the column `path`, given those that it had before."""
        return values


class ComputedSource(DerivedSource):
    """Over a mapped parent, the computed columns are written to a mapped file on first use. Otherwise they are computed
    for each block that is loaded. The other columns remain the parent's.
    """

    def __init__(self, selection: Selection, operation: ColumnOperation) -> None:
        self._selection, self._parent, self._operation = selection, selection.source, operation
        self._scratch_file, self._computed_fraction = ScratchFile(), 0.0

    @functools.cached_property
    def _plan(self) -> ColumnPlan:
        return self._operation.create_plan(self._selection.field)

    @functools.cached_property
    def field(self) -> Field:  # type: ignore[override]
        return self._plan.field

    @functools.cached_property
    def row_count(self) -> int:  # type: ignore[override]
        return self._parent.row_count

    @functools.cached_property
    def row_indices(self) -> Array | None:  # type: ignore[override]
        return self._parent.row_indices

    def _map_table(self) -> Table:
        columns, parent_table = self._plan.columns, self._parent.table
        if not columns:
            return parent_table
        file = pa.BufferReader(self._scratch_file.map_content(self._write_blocks))
        chunks, start = [], 0
        while start < parent_table.row_count:
            batch = pa.ipc.open_stream(file).read_all().to_batches()[0]
            paths = [columns[int(name)].path for name in batch.schema.names[1:]]
            # The process that wrote the file may have had other chunks, if the store was compacted since.
            for first_row, block in parent_table.slice_rows(start, start + len(batch)):
                arrays = dict(zip(paths, batch.slice(first_row - start, len(block)).columns[1:]))
                chunks.append(self._replace_columns(block, arrays))
            start += len(batch)
        return Table(chunks)

    def _replace_columns(self, block: Any, changed_arrays: dict[ColumnPath, Any]) -> Any:
        unchanged_arrays = {
            path: convert_to_stored_layout(get_column_array(block, path), get_column_field(self.field, path))
            for path in {column.path for column in self._plan.columns} - changed_arrays.keys()
        }
        return replace_arrays(block, self.field, changed_arrays | unchanged_arrays)

    @functools.cached_property
    def _row_mask(self) -> RowMask:
        return RowMask.from_rows(self._selection.get_table_rows(), self.table_row_count)

    def _compute_columns(self, first_row: int, block: Any) -> dict[int, Any]:
        """Return each column of the plan that changes, by its index."""
        is_selected = self._row_mask.get_slice(first_row, len(block))
        arrays = (_compute_selected_rows(column, block, is_selected) for column in self._plan.columns)
        return {index: array for index, array in enumerate(arrays) if array is not None}

    def _compute_chunk(self, first_row: int, chunk: Any) -> Any:
        arrays = {
            self._plan.columns[index].path: each for index, each in self._compute_columns(first_row, chunk).items()
        }
        fraction = sum(array.nbytes for array in arrays.values()) / (chunk.nbytes + 1)
        self._computed_fraction = max(self._computed_fraction, fraction)
        return self._replace_columns(chunk, arrays)

    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]:
        if self.is_mapped:
            return super().load_ranges(ranges)
        tables = self._parent.load_ranges(ranges)
        if not self._plan.columns:
            return tables
        return [Table(list(itertools.starmap(self._compute_chunk, table)), table.chunk_offsets) for table in tables]

    def get_computed_fraction(self) -> float:
        return self._computed_fraction + super().get_computed_fraction()

    def read_stored_lengths(self, path: ColumnPath, rows: Array) -> Array | None:
        is_computed = any(path[: len(column.path)] == column.path for column in self._plan.columns)
        return None if is_computed else self._parent.read_stored_lengths(path, rows)

    def _write_blocks(self, sink: Any) -> None:
        """Write one Arrow stream for each block: a column of nulls for its length, then the columns that changed."""
        columns, table = self._plan.columns, self._parent.table
        for first_row, block in iter_blocks(table, [path for column in columns for path in column.input_paths]):
            changed_arrays = {str(index): array for index, array in self._compute_columns(first_row, block).items()}
            batch = pa.record_batch({"rows": pa.nulls(len(block))} | changed_arrays)
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
        vars(self).pop("_row_mask", None)

    def get_fingerprint(self) -> str:
        parts, fingerprint = self._operation.get_fingerprint_parts(), self._parent.get_fingerprint()
        return compute_digest(fingerprint, *parts) if parts else fingerprint

    @property
    def parents(self) -> list[SplitSource]:
        return [self._parent]

    def find_distinct_values(self, path: ColumnPath) -> set[Any]:
        return self._operation.map_distinct_values(path, find_distinct_values(self._parent, path))

    def find_discontinuities(self) -> Array:
        return find_discontinuities(self._parent)


def _compute_selected_rows(column: ComputedColumn, block: Any, is_selected: Array) -> Any:
    inputs = [get_column_array(block, path) for path in column.input_paths]
    try:
        try:
            return column.compute_array(*inputs)
        except TreeValidationError:  # the invalid value may be in a row that the view does not contain
            selected_rows = pa.array(np.arange(len(block)), mask=~is_selected)
            return column.compute_array(*(array.take(selected_rows) for array in inputs))
    except TreeValidationError as error:
        raise_with_path(error, format_column(column.path))

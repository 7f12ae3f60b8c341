"""The interface of derived splits, and what can be traced back through them to the stored data."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from feedline.storage.derived.columns import ColumnPath, find_column_field, get_column_array
from feedline.storage.derived.scanning import scan_columns
from feedline.storage.paging.base import BlockStorage
from feedline.storage.schema import Field, NumericField, TextField, select_fields
from feedline.storage.splits import SplitSource
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath

_LOCAL_ATTRIBUTES = "_mapped_table", "row_indices", "_plan", "_row_mask", "block_map", "block_tables"


class DerivedSource(SplitSource):
    """Its `field` and `table` are computed on first use, so an unused split costs nothing and raises no error."""

    @property
    @abc.abstractmethod
    def parents(self) -> list[SplitSource]: ...

    @functools.cached_property
    def is_mapped(self) -> bool:  # type: ignore[override]
        return all(parent.is_mapped for parent in self.parents)

    @functools.cached_property
    def is_remote(self) -> bool:  # type: ignore[override]
        return any(parent.is_remote for parent in self.parents)

    @functools.cached_property
    def table_row_count(self) -> int:
        return sum(parent.table_row_count for parent in self.parents)

    def get_storages(self) -> list[BlockStorage]:
        return [storage for parent in self.parents for storage in parent.get_storages()]

    def get_computed_fraction(self) -> float:
        return max(parent.get_computed_fraction() for parent in self.parents)

    def verify_data(self) -> None:
        for source in dict.fromkeys(find_base_sources(self)):
            source.verify_data()

    @abc.abstractmethod
    def find_distinct_values(self, path: ColumnPath) -> set[Any]:
        """Implement the function `find_distinct_values`."""

    @abc.abstractmethod
    def find_discontinuities(self) -> Array:
        """Implement the function `find_discontinuities`."""

    @property
    def table(self) -> Table:
        return self._mapped_table if self.is_mapped else self._load_whole_table()

    @functools.cached_property
    def _mapped_table(self) -> Table:
        return self._map_table()

    @abc.abstractmethod
    def _map_table(self) -> Table:
        """Return the table, if all parents are mapped."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _LOCAL_ATTRIBUTES}


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """The rows and fields of a split that a `Store` exposes."""

    source: SplitSource
    field_selections: tuple[list[KeyPath], ...]
    subset_indices: Array | None

    @property
    def field(self) -> Field:
        return functools.reduce(select_fields, self.field_selections, self.source.field)

    @property
    def row_count(self) -> int:
        return self.source.row_count if self.subset_indices is None else len(self.subset_indices)

    def get_table_rows(self) -> Array | None:
        """Return the selected rows of `source.table`, or None for all rows in order."""
        rows = self.source.row_indices
        if self.subset_indices is None:
            return rows
        return self.subset_indices if rows is None else rows[self.subset_indices]

    def find_discontinuities(self) -> Array:
        return select_discontinuities(find_discontinuities(self.source), self.subset_indices)


class RowMask(NamedTuple):
    """Whether each row of a table is selected. None stands for all."""

    is_selected: Array | None

    @classmethod
    def from_rows(cls, rows: Array | None, row_count: int) -> "RowMask":
        if rows is None:
            return cls(None)
        is_selected = np.zeros(row_count, bool)
        is_selected[rows] = True
        return cls(is_selected)

    def get_slice(self, first_row: int, row_count: int) -> Array:
        if self.is_selected is None:
            return np.ones(row_count, bool)
        return self.is_selected[first_row : first_row + row_count]


def find_base_sources(source: SplitSource) -> list[SplitSource]:
    """Return the splits that hold the data from which `source` is derived."""
    if not isinstance(source, DerivedSource):
        return [source]
    return [base_source for parent in source.parents for base_source in find_base_sources(parent)]


def is_categorical(field: Field | None) -> bool:
    if isinstance(field, NumericField):
        return field.shape == () and field.is_integer and field.unit is None
    return isinstance(field, TextField) and not field.is_binary


def find_distinct_values(source: SplitSource, path: ColumnPath) -> set[Any]:
    """Return the strings or integers of a column, and None if it has nulls. Rows that views removed count too."""
    if isinstance(source, DerivedSource):
        return source.find_distinct_values(path)
    if not is_categorical(find_column_field(source.field, path)):
        return {None}
    values: set[Any] = set()
    for block in scan_columns(source, None, [path]):
        values.update(get_column_array(block.array, path).unique().to_pylist())
    return values


def find_discontinuities(source: SplitSource) -> Array:
    """Return whether each row starts a part of a concatenation, or follows rows that were removed."""
    if isinstance(source, DerivedSource):
        return source.find_discontinuities()
    return select_discontinuities(np.zeros(source.table_row_count, bool), source.row_indices)


def select_discontinuities(is_discontinuous: Array, indices: Array | None) -> Array:
    """Ascending `indices` remove rows, which leaves gaps. Any others define a new order, as sorting does."""
    if indices is None:
        return is_discontinuous
    strides = np.diff(indices)
    selected: Array = is_discontinuous[indices]
    selected[1:][strides != 1] = (strides > 0).all()
    return selected

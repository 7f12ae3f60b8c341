"""The interface of a split's data."""

import abc
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from feedline.sampling.blocks import MIN_DENSITY
from feedline.storage.paging.base import BlockStorage, ExternalStorage, RowRange, slice_ranges
from feedline.storage.paging.block_map import BlockMap
from feedline.storage.paging.block_tables import BlockTables
from feedline.storage.schema import Field
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array

# The names of some columns and their ancestors, or None for all columns.
ColumnPaths = Sequence[tuple[str, ...]] | None


class SplitSource(abc.ABC):
    """The rows of a table. Unless `is_mapped`, that table is loaded a few blocks at a time."""

    field: Field
    row_count: int
    # The rows of the table that belong to the split, or None for all rows in order.
    row_indices: Array | None = None
    is_mapped = True
    is_remote = False

    @property
    @abc.abstractmethod
    def table(self) -> Table:
        """All rows at once. Unless `is_mapped`, use `load_table` or `iter_tables` instead."""

    @abc.abstractmethod
    def get_fingerprint(self) -> str: ...

    @abc.abstractmethod
    def verify_data(self) -> None: ...

    @property
    def table_row_count(self) -> int:
        return self.table.row_count

    def get_storages(self) -> list[BlockStorage]:
        """Return the storages whose rows, in turn, are those of the table."""
        return [ExternalStorage(self.table)]

    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]:
        """Return a table of each range, with its rows' usual numbers. Nothing is retained or verified."""
        return slice_ranges(self.table, ranges)

    def get_computed_fraction(self) -> float:
        """Return the memory that the tables from `load_ranges` allocate, relative to the size of their blocks."""
        return 0.0

    def read_stored_lengths(self, path: tuple[str, ...], rows: Array) -> Array | None:
        """Return the first axis's size, or the scalar, of a column in `rows`, if that needs none of their blocks."""
        return None

    @functools.cached_property
    def block_map(self) -> BlockMap:
        return BlockMap(self.get_storages())

    @functools.cached_property
    def block_tables(self) -> BlockTables:
        # A reference cycle would keep the blocks of a discarded store pinned.
        return BlockTables(self.block_map, weakref.proxy(self))

    @property
    def block_offsets(self) -> Array:
        return self.block_map.row_offsets

    @property
    def block_bytes(self) -> Array:
        return self.block_map.block_bytes

    @property
    def cache_bytes(self) -> int | None:
        return self.block_map.cache_bytes

    def load_table(self, rows: Array) -> Table:
        """Return a table that has at least `rows`. Its blocks are pinned while it, or any of its arrays, is alive."""
        return self.table if self.is_mapped else self.block_tables.load_rows(rows, len(rows))[0]

    def iter_tables(self, rows: Array | None = None) -> Iterator[Table]:
        """Yield tables in ascending order, which together have at least `rows`, or else all rows."""
        if not self.block_map.is_wholly_verified and self.block_map.is_small:
            block_map = self.block_map
            block_map.verify_blocks(
                np.arange(len(block_map.is_verified)) if rows is None else block_map.find_blocks(rows)
            )
        yield from [self.table] if self.is_mapped else self.block_tables.iter_tables(rows)

    def _load_whole_table(self) -> Table:
        return self.load_table(np.arange(self.table_row_count))

    def measure_selected_fraction(self, paths: ColumnPaths) -> float:
        """Return the share of the columns at `paths` in the bytes of the local blocks."""
        block_map = self.block_map
        if paths is None or (block_index := block_map.largest_local_block) is None:
            return 1.0
        key, fractions = tuple(paths), vars(self).setdefault("_selected_fractions", {})
        if key not in fractions:
            table = self.load_ranges(block_map.get_ranges([block_index]))[0]
            byte_count = sum(chunk.nbytes for path in paths for chunk in table.get_nested_column(path).chunks)
            fractions[key] = min(byte_count / max(block_map.block_bytes[block_index], 1), 1.0)
        return float(fractions[key])

    def announce_rows(self, rows: Array, paths: ColumnPaths = None, is_dense: bool = False) -> Callable[[], None]:
        """Start to fetch the blocks of `rows`, and return a function that releases them.

        A local block is read only if much of it is needed. With `is_dense`, `rows` stand for their whole blocks.
        """
        reads_local_blocks = self.measure_selected_fraction(paths) >= MIN_DENSITY
        return self.block_map.announce_rows(rows, is_dense, reads_local_blocks).release_blocks

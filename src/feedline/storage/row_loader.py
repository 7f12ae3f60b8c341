"""Make the rows of a batch readable: load their blocks, request their pages, and verify their checksums."""

import bisect
import copy
import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from feedline.sampling.blocks import MIN_DENSITY
from feedline.storage.addresses import get_column_accessor, request_row_pages
from feedline.storage.derived.columns import iter_columns
from feedline.storage.rows import RowReader
from feedline.storage.schema import Field, NumericField, TextField
from feedline.storage.source import SplitSource
from feedline.storage.table import Table, count_leading_true
from feedline.tree.dtype_names import Array

_Value = TypeVar("_Value")

# Whether rows are in the page cache is tested on a sample of them, in at most 1% of the time.
_MIN_PROBED_ROWS, _MAX_PROBE_STRIDE, _MIN_PROBE_SECONDS, _PROBE_TIME_RATIO = 8, 64, 0.01, 100
# Rows that are not in the page cache are requested up to this many at a time, or one batch.
_MAX_REQUESTED_ROWS = 2048
# Scattered reads from disk earn this many bytes of verification for each byte. Whole blocks read about five times as
# fast, so it costs about 5%.
_VERIFICATION_RATIO = 0.25
_READ_AHEAD_BLOCK_COUNT = 4
_MIN_SEQUENCE_ROWS, _MAX_SEQUENCE_GAP = 64, 32


class TableBinding(Generic[_Value]):
    """Calls `bind_table` once for each table, and frees the result with that table."""

    def __init__(self, bind_table: Callable[[Table], _Value]) -> None:
        self._bind_table = bind_table
        self._values: weakref.WeakKeyDictionary[Table, _Value] = weakref.WeakKeyDictionary()

    def __call__(self, table: Table) -> _Value:
        if (value := self._values.get(table)) is None:
            value = self._values[table] = self._bind_table(copy.copy(table))  # the original must stay weak
        return value


class RowLoader:
    """Loads the rows of the table of `source`, for a reader of the columns in `field`."""

    def __init__(self, source: SplitSource, field: Field) -> None:
        self.source, self._field, self._block_map = source, field, source.block_map
        self._table = source.table if source.is_mapped else None
        self._next_probe_time = math.inf if self._block_map.is_small else 0.0
        self._was_cold, self._reads_ahead, self._previous_row, self._verification_credit = False, False, -1, 0.0
        self._announcements: dict[int, Any] = {}

    @functools.cached_property
    def _selected_fraction(self) -> float:
        return self.source.measure_selected_fraction([path for path, _ in iter_columns(self._field)])

    @functools.cached_property
    def _is_wide(self) -> bool:
        return self._selected_fraction >= MIN_DENSITY

    @functools.cached_property
    def mean_bytes(self) -> tuple[float, float]:
        """The size of a block, and of a row."""
        byte_count, block_count = float(self.source.block_bytes.sum()), len(self.source.block_bytes)
        return byte_count / max(block_count, 1) + 1, byte_count / max(self.source.table_row_count, 1)

    @functools.cached_property
    def _gathered_columns(self) -> list[tuple[tuple[str, ...], Field]]:
        return [
            (path, field)
            for path, field in iter_columns(self._field)
            if isinstance(field, TextField)
            or (isinstance(field, NumericField) and (field.is_fixed_shape or field.is_ragged))
        ]

    def bind_tables(self, bind_table: Callable[[Table], _Value]) -> TableBinding[_Value]:
        binding = TableBinding(bind_table)
        binding(self._table or Table([]))  # raises any error in its arguments now
        return binding

    def get_ready_table(self) -> Table | None:
        """Return the whole table, if any of its rows may be read without a call to `load_rows`."""
        return self._table if self._block_map.is_wholly_verified and time.monotonic() < self._next_probe_time else None

    def load_table(self, rows: Array) -> Table:
        return self.get_ready_table() or self.load_rows(rows, len(rows))[0]

    def load_rows(self, rows: Array, required_count: int) -> tuple[Table, int]:
        """Return a table, and how many leading `rows` are ready in it: `required_count`, and those that cost little."""
        if self._table is None:
            table, count = self.source.block_tables.load_rows(rows, required_count)
        else:
            table, count = self._table, len(rows)
        return table, self._prepare_rows(table, rows[:count], required_count) if count else 0

    def _prepare_rows(self, table: Table, rows: Array, required_count: int) -> int:
        is_sequential, is_cold = self._track_sequence(rows), False
        if (started := time.monotonic()) >= self._next_probe_time:
            if not self._block_map.is_wholly_verified and self._is_wide:
                rows = self._wait_for_read_ahead(rows, required_count)
                started = time.monotonic()
            if is_sequential or not self._was_cold:
                stride = min(-(-len(rows) // _MIN_PROBED_ROWS), _MAX_PROBE_STRIDE)
                is_cold = self._request_pages(table, rows[:_MAX_REQUESTED_ROWS][::-stride])
            if (is_cold or self._was_cold) and not is_sequential:
                rows = rows[: max(required_count, _MAX_REQUESTED_ROWS)]
                is_cold |= self._request_pages(table, rows)
            seconds = max(_PROBE_TIME_RATIO * (time.monotonic() - started), _MIN_PROBE_SECONDS)
            self._next_probe_time = 0.0 if is_cold else started + (_MIN_PROBE_SECONDS if self._was_cold else seconds)
            self._was_cold, self._reads_ahead = is_cold, is_cold or self._reads_ahead
        if is_sequential and self._reads_ahead and self._is_wide:
            self._read_ahead(rows[required_count - 1 : required_count])
        if self._block_map.is_wholly_verified:
            return len(rows)
        return self._verify_rows(rows, required_count, is_cold and not is_sequential)

    def _wait_for_read_ahead(self, rows: Array, required_count: int) -> Array:
        """Return the leading rows that are worth preparing. Requests for single pages would slow the read-ahead."""
        block_map = self._block_map
        if len(block_map.verify_cheap_blocks(rows[:required_count])) or self._was_cold:
            return rows
        return rows[: count_leading_true(block_map.is_verified.take(block_map.find_blocks(rows)))]

    def verify_rows(self, rows: Array) -> None:
        """Verify the blocks of `rows` even if they are scattered on disk, unless few of their columns are read."""
        if not self._block_map.is_wholly_verified and (self._block_map.is_small or self._is_wide):
            self._block_map.verify_blocks(self._block_map.find_blocks(rows))

    def _track_sequence(self, rows: Array) -> bool:
        """Return whether `rows` are a long range, or continue one. Other workers may read the rows in between."""
        first_row, last_row = int(rows[0]), int(rows[-1])
        gap, self._previous_row = first_row - self._previous_row, first_row
        is_candidate = len(rows) >= _MIN_SEQUENCE_ROWS or 0 < gap <= _MAX_SEQUENCE_GAP * len(rows)
        if not is_candidate or not 0 <= last_row - first_row < 2 * len(rows):
            return False
        return len(rows) == 1 or bool((np.diff(rows[:_MIN_SEQUENCE_ROWS]) >= 0).all())

    def _read_ahead(self, rows: Array) -> None:
        next_block = int(self._block_map.find_blocks(rows)[0]) + 1
        stop_block = min(next_block + _READ_AHEAD_BLOCK_COUNT, len(self._block_map.is_verified))
        blocks = [block for block in range(next_block, stop_block) if block not in self._announcements]
        self._announcements = {
            block: each for block, each in self._announcements.items() if next_block - 1 <= block < stop_block
        }
        self._announcements |= {block: self._block_map.announce_blocks([block], True) for block in blocks}

    def _request_pages(self, table: Table, rows: Array) -> bool:
        if len(rows) == 1 and not self._was_cold:  # one sample must not pay for the accessors of every chunk
            table = Table.from_blocks(table.slice_rows(int(rows[0]), int(rows[0]) + 1))
        accessors = [
            get_column_accessor(table.get_nested_column(path), field) for path, field in self._gathered_columns
        ]
        return request_row_pages(accessors, table.locate_rows(rows))

    def _verify_rows(self, rows: Array, required_count: int, is_scattered_on_disk: bool) -> int:
        block_map = self._block_map
        if block_map.is_small or (self._is_wide and not is_scattered_on_disk):
            block_indices = block_map.find_blocks(rows)
            if block_map.is_verified.take(block_indices).all():
                return len(rows)
            block_map.verify_blocks(block_indices[:required_count])
            return count_leading_true(block_map.is_verified.take(block_indices))
        # Verifying every block would read far more than these rows.
        mean_block_bytes, mean_row_bytes = self.mean_bytes
        self._verification_credit += _VERIFICATION_RATIO * self._selected_fraction * mean_row_bytes * len(rows)
        if self._is_wide or self._verification_credit >= mean_block_bytes:
            paid_count, self._verification_credit = divmod(self._verification_credit, mean_block_bytes)
            block_map.verify_blocks(block_map.verify_cheap_blocks(rows)[: int(paid_count)])
        return len(rows)

    def create_row_reader(self) -> RowReader:
        field, source, block_map = self._field, self.source, self._block_map
        get_row_reader = TableBinding(lambda table: table.create_row_reader(field))
        block_offsets, is_verified = source.block_offsets.tolist(), block_map.is_verified
        read_mapped_row = None if self._table is None else get_row_reader(self._table)

        def read_row(row: int) -> Any:
            if read_mapped_row and block_map.is_wholly_verified and time.monotonic() < self._next_probe_time:
                return read_mapped_row(row)
            block_index = bisect.bisect_right(block_offsets, row) - 1
            table = self._table or source.block_tables.load_block(block_index)
            if not is_verified[block_index] or time.monotonic() >= self._next_probe_time:
                self._prepare_rows(table, np.array([row]), 1)
            return (read_mapped_row or get_row_reader(table))(row)

        return read_row

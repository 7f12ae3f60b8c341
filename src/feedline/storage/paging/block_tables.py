"""Tables of some blocks of a split that is not mapped at once. A block is pinned while any table has it."""

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from feedline.storage.errors import CacheFullError
from feedline.storage.paging.base import RowRange
from feedline.storage.paging.block_map import BlockMap
from feedline.storage.paging.retention import Retained
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array

# Each block is a memory mapping, of which a process may have about 65,000. The limit is shared by all splits.
MAX_RETAINED_BLOCKS = 8192
# The limit on the computed columns of the retained blocks of one split.
_MAX_COMPUTED_BYTES = 1 << 30
_SCAN_GROUP_BYTES, _SCAN_GROUP_BLOCKS = 64 << 20, 256


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        # The table of each block, with the most recently used one last.
        self.blocks: collections.OrderedDict[int, Table] = collections.OrderedDict()
        self.table = Table([])
        self.table_block_count = 0
        _states[id(self)] = self


_states: weakref.WeakValueDictionary[int, _State] = weakref.WeakValueDictionary()


class RangeLoader(Protocol):
    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]: ...

    def get_computed_fraction(self) -> float: ...


class BlockTables:
    def __init__(self, block_map: BlockMap, source: RangeLoader) -> None:
        self._block_map, self._source = block_map, source
        self._retained: Retained[_State] = Retained()
        self._block_count = len(block_map.row_offsets) - 1

    def _get_state(self) -> _State:
        state = self._retained.value = self._retained.value or _State()
        return state

    def _get_max_block_count(self) -> int:
        computed_bytes = self._source.get_computed_fraction() * self._block_map.block_bytes[:1024].mean()
        return max(min(MAX_RETAINED_BLOCKS, int(_MAX_COMPUTED_BYTES / (computed_bytes + 1))), 1)

    def load_block(self, block_index: int) -> Table:
        with contextlib.suppress(KeyError):
            return self._get_state().blocks[block_index]
        return self._load_blocks([block_index])[block_index]

    def _load_blocks(self, block_indices: list[int]) -> dict[int, Table]:
        # No reference to the state is held during a load, which may have to release it.
        tables: dict[int, Any] = {index: self._get_state().blocks.get(index) for index in block_indices}
        try:
            if missing_indices := [index for index, table in tables.items() if table is None]:
                tables.update(
                    zip(missing_indices, self._source.load_ranges(self._block_map.get_ranges(missing_indices)))
                )
        except BaseException:
            tables.clear()  # the traceback must not keep them pinned
            raise
        state = self._get_state()
        other_states = [other for reference in _states.valuerefs() if (other := reference()) and other is not state]
        shared_count = MAX_RETAINED_BLOCKS - sum(len(other.blocks) for other in other_states)
        max_count = max(shared_count, MAX_RETAINED_BLOCKS // (len(other_states) + 1))
        with state.lock:
            for index, table in tables.items():
                state.blocks[index] = table
                state.blocks.move_to_end(index)
            while len(state.blocks) > max(min(max_count, self._get_max_block_count()), len(tables)):
                state.blocks.popitem(last=False)
        return tables

    def load_rows(self, rows: Array, required_count: int) -> tuple[Table, int]:
        """Return a table with at least the first `required_count` of `rows`, and how many of them it has in a row."""
        if not required_count:
            return Table([]), 0
        if (result := self._reuse_table(rows, required_count)) is not None:
            return result
        block_indices = np.unique(self._block_map.find_blocks(rows[:required_count])).tolist()
        byte_count, cache_bytes = self._block_map.block_bytes[block_indices].sum(), self._block_map.cache_bytes
        if len(block_indices) <= self._get_max_block_count() and byte_count <= 0.9 * (cache_bytes or np.inf):
            try:
                table = self._create_table(block_indices)
                return table, table.count_present_rows(rows)
            except CacheFullError as error:
                if error.is_permanent or len(block_indices) == 1:
                    raise
        return self._copy_rows(np.unique(rows[:required_count])), required_count

    def _reuse_table(self, rows: Array, required_count: int) -> tuple[Table, int] | None:
        state = self._get_state()
        with state.lock:
            table, is_complete = state.table, state.table_block_count == self._block_count
        count = len(rows) if is_complete else table.count_present_rows(rows)
        return (table, count) if count >= required_count else None

    def _create_table(self, block_indices: list[int]) -> Table:
        """Add recently used blocks, so that later batches need no new table, but keep its cost proportionate."""
        has_new_blocks = any(index not in self._get_state().blocks for index in block_indices)
        tables, state = self._load_blocks(block_indices), self._get_state()
        with state.lock:
            count = max(4 * len(tables), 0 if has_new_blocks else 2 * state.table_block_count)
            count = self._block_count if len(state.blocks) == self._block_count else count
            tables = dict(itertools.islice(reversed(state.blocks.items()), count)) | tables
            state.table = Table.from_blocks(itertools.chain.from_iterable(map(tables.__getitem__, sorted(tables))))
            state.table_block_count = len(tables)
            return state.table

    def _copy_rows(self, rows: Array) -> Table:
        """Return a table in memory of the ascending `rows`, whose blocks cannot all be pinned at once."""
        blocks: list[tuple[int, Any]] = []
        for table in self.iter_tables(rows):
            blocks += _copy_table_rows(table, rows)
            del table  # otherwise two blocks would be pinned
        return Table.from_blocks(blocks)

    def iter_tables(self, rows: Array | None) -> Iterator[Table]:
        """Yield the table of each block, or of those with `rows`, in order. The next ones are fetched meanwhile."""
        block_map = self._block_map
        block_indices = np.arange(self._block_count) if rows is None else np.unique(block_map.find_blocks(rows))
        group_bytes = min(_SCAN_GROUP_BYTES, (block_map.cache_bytes or 2**62) // 4)
        max_block_bytes = int(block_map.block_bytes[block_indices].max(initial=1))
        group_size = max(min(group_bytes // max_block_bytes, _SCAN_GROUP_BLOCKS), 1)
        announcements: collections.deque[Any] = collections.deque(maxlen=2)
        for position, block_index in enumerate(block_indices.tolist()):
            if position % group_size == 0 and max_block_bytes <= group_bytes:
                upcoming_indices = block_indices[position + group_size * (position > 0) : position + 2 * group_size]
                announcements.append(block_map.announce_blocks(upcoming_indices.tolist(), reads_local_blocks=False))
            yield self._source.load_ranges(block_map.get_ranges([block_index]))[0]


def _copy_table_rows(table: Table, rows: Array) -> Iterator[tuple[int, Any]]:
    for first_row, chunk in table:
        chunk_rows = rows[rows.searchsorted(first_row) : rows.searchsorted(first_row + len(chunk))]
        if len(chunk_rows):
            copied_chunk = chunk.take(chunk_rows - first_row)
            run_starts = np.flatnonzero(np.diff(chunk_rows, prepend=-2) != 1).tolist()
            for start, stop in itertools.pairwise([*run_starts, len(chunk_rows)]):
                yield int(chunk_rows[start]), copied_chunk.slice(start, stop - start)

"""Read groups of consecutive batches, each from a table that has their rows."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from feedline.sources.base import BatchReader
from feedline.storage.paging.retention import Retained
from feedline.storage.row_loader import RowLoader
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array

# Takes the indices from one batch on, and that batch's size. Returns how many of them may be read together (at least
# that batch), and a function that reads them. Its result keeps their blocks pinned.
GroupStarter = Callable[[Array, int], tuple[int, Callable[[Array, list[int]], Iterator[Any]]]]


def read_groups(
    loader: RowLoader, start_group: GroupStarter, indices: Array, batch_offsets: list[int]
) -> Iterator[Any]:
    batch_count = len(batch_offsets) - 1

    def read_group(first_batch: int) -> tuple[Iterator[Any], int]:
        """Return the group's batches, and the index of the batch after them."""
        start = batch_offsets[first_batch]
        count, read_batches = start_group(indices[start:], batch_offsets[first_batch + 1] - start)
        stop_batch = bisect.bisect_right(batch_offsets, start + count) - 1
        group_offsets = [offset - start for offset in batch_offsets[first_batch : stop_batch + 1]]
        return read_batches(indices[start : batch_offsets[stop_batch]], group_offsets), stop_batch

    def iter_groups() -> Iterator[Iterator[Any]]:
        first_batch = 0
        while first_batch < batch_count:
            batches, first_batch = read_group(first_batch)
            yield batches

    if loader.source.is_mapped:
        return itertools.chain.from_iterable(iter_groups())
    # While an iteration is paused, the cache may take its blocks back. The group then starts again at the next batch.
    retained: Retained[tuple[Iterator[Any], int]] = Retained()

    def read_batch(batch_index: int) -> Any:
        if (group := retained.value) is None or group[1] == batch_index:
            group = retained.value = None
            group = retained.value = read_group(batch_index)
        return next(group[0])

    return map(read_batch, range(batch_count))


def read_bounded_groups(
    loader: RowLoader,
    read_group: Callable[[Array, list[int]], Iterator[Any]],
    indices: Array,
    batch_offsets: list[int],
    max_count: int,
) -> Iterator[Any]:
    """For a view whose `read_group` loads its own table, for one batch or up to `max_count` indices."""
    return read_groups(loader, lambda _, size: (max(size, max_count), read_group), indices, batch_offsets)


class SourceReader:
    """A `BatchReader` over table rows."""

    def __init__(self, loader: RowLoader, create_table_reader: Callable[[Table], BatchReader]) -> None:
        self._loader, self._get_reader = loader, loader.bind_tables(create_table_reader)

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        if (table := self._loader.get_ready_table()) is not None:
            return self._get_reader(table).read_batches(indices, batch_offsets)
        return read_groups(self._loader, self._start_group, indices, batch_offsets)

    def _start_group(self, rows: Array, batch_size: int) -> tuple[int, Any]:
        table, count = self._loader.load_rows(rows, batch_size)
        return count, self._get_reader(table).read_batches

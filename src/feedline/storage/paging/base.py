"""Where the blocks of one stored or external split come from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.storage.paging.cache import BlockCache
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array

RowRange = tuple[int, int]


class BlockStorage:
    """The defaults describe data that is mapped, and has no checksums."""

    # The first row of each block, followed by the row count.
    row_offsets: Array
    # An estimate of the decoded size of each block.
    block_bytes: Array
    is_remote = False
    # Whether `verify_block` has anything to do.
    has_unverified_blocks = False
    prefetch_thread_count = 0

    @property
    def cache(self) -> BlockCache | None:
        return None

    def verify_block(self, block_index: int) -> None:
        """Raise `ValueError` if the block is corrupt. Only the first call, in any worker, reads it."""

    def announce_block(self, block_index: int) -> None:
        """Record that `prefetch_block` is going to read the block."""

    def is_cheap_to_verify(self, block_index: int) -> bool:
        return True

    def prefetch_block(self, block_index: int, is_needed: Callable[[], bool]) -> Any:
        """A `PrefetchTask`. It is called only if `prefetch_thread_count` is positive."""


class ExternalStorage(BlockStorage):
    def __init__(self, table: Table) -> None:
        self._table, self.row_offsets = table, np.array(table.chunk_offsets, np.int64)

    @functools.cached_property
    def block_bytes(self) -> Array:  # type: ignore[override]
        return np.array([chunk.nbytes for chunk in self._table.chunks], np.int64)


def slice_ranges(table: Table, ranges: Sequence[RowRange]) -> list[Table]:
    return [Table.from_blocks(table.slice_rows(start, stop)) for start, stop in ranges]

"""The blocks of a table whose rows come from one or more storages, in one numbering."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from feedline.sampling.blocks import MIN_DENSITY
from feedline.storage.paging.base import BlockStorage, RowRange
from feedline.storage.paging.cache import BlockCache
from feedline.storage.paging.cache_space import create_size_error
from feedline.storage.paging.tasks import Announcement, map_concurrently
from feedline.storage.table import RangeIndex
from feedline.tree.dtype_names import Array

# Up to this size, every block is verified before it is read, and page advice is not worth its cost.
_SMALL_TABLE_BYTES = 64 << 20
_MAX_SERIAL_VERIFICATIONS = 8


class BlockMap:
    def __init__(self, storages: Sequence[BlockStorage]) -> None:
        self._storages = storages
        block_counts = [len(storage.row_offsets) - 1 for storage in storages]
        self._first_blocks = np.cumsum([0, *block_counts])
        row_counts = [np.diff(storage.row_offsets) for storage in storages]
        self.row_offsets = np.concatenate([np.zeros(1, np.int64), *row_counts]).cumsum()
        self.is_verified = np.repeat([not storage.has_unverified_blocks for storage in storages], block_counts)
        self.is_wholly_verified = bool(self.is_verified.all())

    @functools.cached_property
    def block_bytes(self) -> Array:
        return np.concatenate([storage.block_bytes for storage in self._storages])

    @functools.cached_property
    def is_small(self) -> bool:
        return bool(self.block_bytes.sum() <= _SMALL_TABLE_BYTES)

    @functools.cached_property
    def largest_local_block(self) -> int | None:
        """A typical block of those that are read in place and have checksums, if there are any."""
        has_checksums = [storage.has_unverified_blocks for storage in self._storages]
        sizes = np.diff(self.row_offsets) * np.repeat(has_checksums, np.diff(self._first_blocks))
        return int(sizes.argmax()) if sizes.any() else None

    @functools.cached_property
    def cache_bytes(self) -> int | None:
        """The smallest limit of the caches that hold blocks of this table."""
        return min((storage.cache.max_bytes for storage in self._storages if storage.cache), default=None)

    @functools.cached_property
    def find_blocks(self) -> Callable[[Array], Array]:
        """A function that returns the block of each row."""
        return RangeIndex(self.row_offsets).find_ranges

    def get_ranges(self, block_indices: Iterable[int]) -> list[RowRange]:
        return [(int(self.row_offsets[index]), int(self.row_offsets[index + 1])) for index in block_indices]

    def _locate_block(self, block_index: int) -> tuple[BlockStorage, int]:
        storage_index = int(self._first_blocks.searchsorted(block_index, "right")) - 1
        return self._storages[storage_index], int(block_index - self._first_blocks[storage_index])

    def verify_cheap_blocks(self, rows: Array) -> Array:
        """Verify the blocks of `rows` that read-ahead reads anyway, and return those that remain unverified."""
        block_indices = self.find_blocks(rows)
        block_indices = np.array(sorted(set(block_indices[~self.is_verified[block_indices]].tolist())), np.int64)
        storage_indices = self._first_blocks.searchsorted(block_indices, "right") - 1
        locations = zip(storage_indices.tolist(), (block_indices - self._first_blocks[storage_indices]).tolist())
        is_cheap = np.array([self._storages[each].is_cheap_to_verify(index) for each, index in locations], bool)
        self.verify_blocks(block_indices[is_cheap])
        return np.compress(~is_cheap, block_indices)

    def verify_blocks(self, block_indices: Array) -> None:
        def verify_block(block_index: int) -> None:
            storage, index = self._locate_block(block_index)
            storage.verify_block(index)
            self.is_verified[block_index] = True

        pending_indices = sorted(set(block_indices[~self.is_verified[block_indices]].tolist()))
        if len(pending_indices) > _MAX_SERIAL_VERIFICATIONS:
            map_concurrently(verify_block, pending_indices)
        else:
            for block_index in pending_indices:
                verify_block(block_index)
        if pending_indices:
            self.is_wholly_verified = bool(self.is_verified.all())

    def announce_rows(self, rows: Array, is_dense: bool, reads_local_blocks: bool) -> Announcement:
        block_indices, first_positions, counts = np.unique(
            self.find_blocks(rows), return_index=True, return_counts=True
        )
        block_rows = self.row_offsets[block_indices + 1] - self.row_offsets[block_indices]
        is_worth_reading = (is_dense | (counts >= MIN_DENSITY * block_rows)) & reads_local_blocks
        order = first_positions.argsort()
        locations = list(map(self._locate_block, block_indices[order].tolist()))
        cached_bytes = collections.Counter[BlockCache]()
        for storage, index in locations:
            if storage.cache:
                cached_bytes[storage.cache] += int(storage.block_bytes[index])
        for cache, byte_count in cached_bytes.items():
            if byte_count > cache.max_bytes:
                error = create_size_error(cache.directory, cache.max_bytes, byte_count, "the shuffle window")
                error.args = (f"{error}, or lower window_bytes in BlockShuffle",)
                raise error
        return _announce_locations(
            location for location, is_read in zip(locations, is_worth_reading[order]) if is_read or location[0].cache
        )

    def announce_blocks(self, block_indices: Iterable[int], reads_local_blocks: bool) -> Announcement:
        locations = map(self._locate_block, block_indices)
        return _announce_locations(location for location in locations if reads_local_blocks or location[0].cache)


def _announce_locations(locations: Iterable[tuple[BlockStorage, int]]) -> Announcement:
    tasks = []
    for storage, index in locations:
        if storage.prefetch_thread_count:
            storage.announce_block(index)
            tasks.append((functools.partial(storage.prefetch_block, index), storage.prefetch_thread_count))
    return Announcement(tasks)

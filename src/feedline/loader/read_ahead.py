"""Announce the blocks that a plan will read to their storage, and release them afterwards."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.sampling.blocks import Blocks, Release
from feedline.sampling.plan import IndexBlock, ReadWindow
from feedline.sampling.ranges import find_run_offsets, remove_duplicates

# The window that is being read, and the next.
_WINDOW_COUNT = 2
_SEQUENTIAL_WINDOW_BYTES = 64 << 20
# A window of an order that was not made for the cache takes at most this part of it.
_MAX_CACHE_FRACTION = 1 / 4


class ReadAhead:
    """Outlives an iteration, to hold the first window of the next epoch."""

    def __init__(self) -> None:
        self._release_next_epoch: Release | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, ()

    def close(self) -> None:
        release, self._release_next_epoch = self._release_next_epoch, None
        if release is not None:
            release()

    def announce_windows(
        self,
        index_blocks: Iterator[IndexBlock],
        windows: Iterator[ReadWindow],
        blocks: Blocks,
        pending_batch_count: int,
        announce_next_epoch: Callable[[], Release | None],
        cleanup: contextlib.ExitStack,
    ) -> Iterator[IndexBlock]:
        """Return `index_blocks`, cut at the ends of `windows`. Workers may still be reading `pending_batch_count`."""
        announced: collections.deque[tuple[int, Release]] = collections.deque()
        cleanup.callback(lambda: [release() for _, release in announced])
        pending_starts: collections.deque[int] = collections.deque(maxlen=pending_batch_count + 1)
        if pending_batch_count:
            index_blocks = itertools.chain.from_iterable(map(IndexBlock.split_batches, index_blocks))

        def iterate_blocks() -> Iterator[IndexBlock]:
            start, has_windows = 0, True
            for block in index_blocks:
                while block.positions:
                    assert block.batch_offsets is not None
                    pending_starts.append(start)
                    while announced and announced[0][0] <= pending_starts[0]:
                        announced.popleft()[1]()
                    batch_stop = start + block.batch_offsets[1]
                    while has_windows and (len(announced) < _WINDOW_COUNT or announced[-1][0] < batch_stop):
                        if (window := next(windows, None)) is not None:
                            announced.append((window.sample_count, blocks.announce(window.block_ids)))
                        self.close()
                        if window is None:
                            has_windows, self._release_next_epoch = False, announce_next_epoch()
                    count = len(block.positions)
                    if count > 1 and announced:
                        count = min(
                            max(bisect.bisect_right(block.batch_offsets, announced[0][0] - start) - 1, 1), count
                        )
                    start += block.batch_offsets[count]
                    if count == len(block.positions):
                        yield block
                        break
                    yield block.slice_batches(0, count)
                    block = block.slice_batches(count, len(block.positions))

        return iterate_blocks()


def find_windows(index_blocks: Iterator[IndexBlock], blocks: Blocks) -> Iterator[ReadWindow]:
    """Divide any order into windows that fit the cache."""
    max_bytes = _MAX_CACHE_FRACTION * blocks.cache_bytes if blocks.cache_bytes else _SEQUENTIAL_WINDOW_BYTES
    window_bytes = min(max_bytes, _SEQUENTIAL_WINDOW_BYTES)
    block_ids: dict[int, None] = {}
    sample_count = byte_count = 0
    for index_block in index_blocks:
        sample_ids = blocks.locate_samples(index_block.indices % blocks.sample_count)  # a sampler's may be negative
        offsets = find_run_offsets(sample_ids)
        run_ids = sample_ids[offsets[:-1]]
        distinct_ids = remove_duplicates(run_ids)
        if len(distinct_ids) < len(run_ids):  # the order is not sequential, so these batches are one window
            sample_count += len(sample_ids)
            fits_cache = byte_count + blocks.byte_counts[distinct_ids].sum() <= max_bytes
            block_ids |= dict.fromkeys(distinct_ids.tolist() if fits_cache else ())
            yield ReadWindow(sample_count, np.array(list(block_ids), np.int64))
            block_ids, byte_count = {}, 0
            continue
        runs = zip(run_ids.tolist(), blocks.byte_counts[run_ids].tolist(), np.diff(offsets).tolist())
        for block_id, block_bytes, size in runs:
            if block_id not in block_ids:
                if block_ids and byte_count + block_bytes > window_bytes:
                    yield ReadWindow(sample_count, np.array(list(block_ids)))
                    block_ids, byte_count = {}, 0
                block_ids[block_id], byte_count = None, byte_count + block_bytes
            sample_count += size
    if block_ids:
        yield ReadWindow(sample_count, np.array(list(block_ids)))

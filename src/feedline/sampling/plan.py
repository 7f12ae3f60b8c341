"""One rank's batches of sample indices for one epoch."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.sampling.ranges import concatenate_ranges, split_range
from feedline.sampling.schedule import Schedule
from feedline.tree.dtype_names import Array

# Enough rows to hide NumPy's cost per call, and few enough to stay in cache.
_BLOCK_ROW_COUNT = 16384


class IndexBlock(NamedTuple):
    """Consecutive batches. Batch `i` is `indices[batch_offsets[i] : batch_offsets[i + 1]]`, at `positions[i]`.

    Without `batch_offsets`, the block is one item of a user's sampler, and `indices` may be of any type.
    """

    first_step: int
    indices: Any
    batch_offsets: list[int] | None
    positions: list[int]
    # Positions from this one on repeat samples.
    epoch_size: int | None = None

    def slice_batches(self, start: int, stop: int) -> "IndexBlock":
        if self.batch_offsets is None:
            return self
        offsets = self.batch_offsets[start : stop + 1]
        indices, first = self.indices[offsets[0] : offsets[-1]], offsets[0]
        offsets = [offset - first for offset in offsets]
        return IndexBlock(self.first_step + start, indices, offsets, self.positions[start:stop], self.epoch_size)

    def split_batches(self) -> Iterator["IndexBlock"]:
        return (self.slice_batches(index, index + 1) for index in range(len(self.positions)))

    def __str__(self) -> str:
        return f"the samples {self.indices.tolist() if isinstance(self.indices, np.ndarray) else self.indices}"


def merge_blocks(blocks: Iterator[IndexBlock]) -> Iterator[IndexBlock]:
    """Join consecutive single batches of integers, so that a reader can gather many at once."""
    block_step_count = 1
    while group := list(itertools.islice(blocks, block_step_count)):
        batch_offsets = [0, *itertools.accumulate(len(block.indices) for block in group)]
        indices = np.fromiter(itertools.chain.from_iterable(block.indices for block in group), np.int64)
        yield IndexBlock(group[0].first_step, indices, batch_offsets, [block.positions[0] for block in group])
        block_step_count = max(min(4 * block_step_count, _BLOCK_ROW_COUNT * len(group) // len(indices)), 1)


class ReadWindow(NamedTuple):
    """The source's blocks that a rank needs until it has received `sample_count` samples from some step on."""

    sample_count: int
    block_ids: Array


class WindowedOrder(Protocol):
    def iterate_windows(self, rank: int, position: int) -> Iterator[ReadWindow]:
        """Yield the windows of `rank` from `position` on, which starts a step of the current layout."""

    def iterate_indices(self, start: int, stop: int) -> Iterator[Array]:
        """Yield the samples of all ranks from position `start` to `stop`, in any order."""


@dataclasses.dataclass(frozen=True)
class Plan:
    schedule: Schedule
    # Maps positions in the epoch to sample indices.
    get_indices: Callable[[Array], Array]
    # The plan orders the samples from this index on. The argument and the result of `get_indices` count from it.
    first_position: int = 0
    # Set if ranks own blocks. Its positions and indices also count from `first_position`.
    windowed_order: WindowedOrder | None = None

    def locate_samples(self, positions: Array) -> Array:
        first = self.first_position
        return first + self.get_indices(positions - first) if first else self.get_indices(positions)

    def iterate_indices(self, start: int, stop: int) -> Iterator[Array]:
        """Yield the samples of all ranks from position `start` to `stop`, in any order."""
        first = self.first_position
        if self.windowed_order is not None:
            return (first + indices for indices in self.windowed_order.iterate_indices(start - first, stop - first))
        return map(self.locate_samples, split_range(start, stop))

    def iterate_windows(self, step: int) -> Iterator[ReadWindow]:
        assert self.windowed_order is not None
        position = self.schedule.get_step_start(step) - self.first_position
        return self.windowed_order.iterate_windows(self.schedule.shard.rank, position)

    def iterate_blocks(self, step: int = 0, stop: int | None = None, all_ranks: bool = False) -> Iterator[IndexBlock]:
        schedule = self.schedule
        rank, world_size = (0, 1) if all_ranks else (schedule.shard.rank, schedule.shard.world_size)
        stop = len(range(rank, schedule.batch_count, world_size)[:stop])
        if step >= stop:
            return
        # The first batch does not wait for a whole block.
        start, end = (int(schedule.get_batch_starts(step * world_size + rank + offset)) for offset in (0, 1))
        yield self._create_block(step, np.arange(start, end), [0, end - start], [start])
        step, block_step_count = step + 1, max(_BLOCK_ROW_COUNT // (end - start), 1)
        while step < stop:
            batch_indices = np.arange(
                step * world_size + rank, min(step + block_step_count, stop) * world_size, world_size
            )
            starts, ends = schedule.get_batch_starts(np.add.outer((0, 1), batch_indices))
            sizes = ends - starts
            batch_offsets = [0, *sizes.cumsum().tolist()]
            del batch_offsets[max(bisect.bisect_left(batch_offsets, 2 * _BLOCK_ROW_COUNT), 2) :]
            starts, sizes = starts[: len(batch_offsets) - 1], sizes[: len(batch_offsets) - 1]
            positions = concatenate_ranges(starts, sizes)
            yield self._create_block(step, positions, batch_offsets, starts.tolist())
            step += len(starts)
            block_step_count = max(_BLOCK_ROW_COUNT * len(starts) // len(positions), 1)

    def _create_block(self, step: int, positions: Array, batch_offsets: list[int], starts: list[int]) -> IndexBlock:
        epoch_size = self.schedule.epoch_size
        if positions[-1] >= epoch_size:
            positions = self.first_position + (positions - self.first_position) % (epoch_size - self.first_position)
        return IndexBlock(step, self.locate_samples(positions), batch_offsets, starts, epoch_size)

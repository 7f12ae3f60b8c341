"""An epoch in which ranks own blocks.

The schedule still gives batch `j` to rank `j % world_size`. This order fills those positions so that the samples of
each rank are a contiguous part of a `BlockSequence`. It therefore depends on the layout, and each change of layout
within an epoch begins a stage, which divides the slots that remain.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.sampling.block_sequence import BlockSequence
from feedline.sampling.block_windows import RankOrder
from feedline.sampling.plan import ReadWindow
from feedline.sampling.ranges import group_positions, slice_ranges, split_range
from feedline.sampling.schedule import FixedSizeSchedule, Remainder, ShardSpec
from feedline.tree.dtype_names import Array


class Stage(NamedTuple):
    """The layout that applies from the position `start` of an epoch."""

    start: int
    world_size: int
    batch_size: int | None
    remainder: Remainder

    @property
    def shard(self) -> ShardSpec:
        return ShardSpec(0, self.world_size, self.remainder)


class _RankPositions:
    """The rank of each position of a stage. The positions that it drops belong to the rank `world_size`."""

    def __init__(self, stage: Stage, epoch_size: int) -> None:
        self._start, self._world_size, self._batch_size = stage.start, stage.world_size, stage.batch_size or 1
        schedule = FixedSizeSchedule(stage.start, epoch_size, stage.shard, self._batch_size)
        # Only the last two steps can have smaller batches.
        full_step_count = max(schedule.step_count - 2, 0)
        batch_indices = np.arange(full_step_count * stage.world_size, schedule.batch_count + 1)
        self._tail_starts = np.minimum(schedule.get_batch_starts(batch_indices), epoch_size)
        self._tail_sizes = np.diff(self._tail_starts, append=epoch_size)
        self._tail_ranks = np.append(batch_indices[:-1] % stage.world_size, stage.world_size)
        self._tail_offsets = np.full(len(batch_indices), full_step_count * self._batch_size)
        second_step = self._tail_offsets[stage.world_size : -1]
        second_step += self._tail_sizes[: len(second_step)]
        self._tail_offsets[-1] = 0

    def locate_positions(self, positions: Array) -> tuple[Array, Array]:
        """Return the rank of each position, and the number of that rank's positions before it."""
        offsets = positions - self._start
        batch_indices = offsets // self._batch_size
        steps = batch_indices // self._world_size
        ranks = batch_indices - steps * self._world_size
        offsets -= (batch_indices - steps) * self._batch_size
        if len(in_tail := np.flatnonzero(positions >= self._tail_starts[0])):
            batches = self._tail_starts.searchsorted(positions[in_tail], "right") - 1
            ranks[in_tail] = self._tail_ranks[batches]
            offsets[in_tail] = self._tail_offsets[batches] + positions[in_tail] - self._tail_starts[batches]
        return ranks, offsets

    def count_samples(self, stop: int) -> list[int]:
        """Return the number of each rank's positions before `stop`."""
        batch_size, world_size = self._batch_size, self._world_size
        step_count, rest = divmod(min(stop, int(self._tail_starts[0])) - self._start, batch_size * world_size)
        counts = np.append(step_count * batch_size + (rest - batch_size * np.arange(world_size)).clip(0, batch_size), 0)
        np.add.at(counts, self._tail_ranks, (stop - self._tail_starts).clip(0, self._tail_sizes))
        return list(counts.tolist())


class _StageOrder:
    def __init__(self, sequence: BlockSequence, window_bytes: int, stage: Stage, ranges: tuple[Array, Array]) -> None:
        self._sequence, self._window_bytes, self._ranges = sequence, window_bytes, ranges
        self._positions = _RankPositions(stage, sequence.blocks.sample_count)
        self._sample_counts = self._positions.count_samples(sequence.blocks.sample_count)
        self._rank_offsets = [0, *itertools.accumulate(self._sample_counts)]
        self._rank_orders: dict[int, RankOrder] = {}

    def _create_rank_order(self, rank: int) -> RankOrder:
        ranges = slice_ranges(*self._ranges, *self._rank_offsets[rank : rank + 2])
        return RankOrder(self._sequence, *ranges, self._window_bytes)

    def _get_rank_order(self, rank: int) -> RankOrder:
        return self._rank_orders.get(rank) or self._rank_orders.setdefault(rank, self._create_rank_order(rank))

    def get_indices(self, positions: Array) -> Array:
        """`positions` ascend."""
        ranks, offsets = self._positions.locate_positions(positions)
        if (ranks == ranks[0]).all():
            return self._get_rank_order(int(ranks[0])).get_indices(offsets)
        indices = np.empty(len(positions), np.int64)
        for rank, selection in group_positions(ranks):
            indices[selection] = self._get_rank_order(rank).get_indices(offsets[selection])
        return indices

    def find_remaining_ranges(self, position: int) -> tuple[Array, Array]:
        counts = zip(self._positions.count_samples(position), self._sample_counts)
        parts = [
            self._create_rank_order(rank).find_remaining_ranges(count)
            for rank, (count, total_count) in enumerate(counts)
            if count < total_count
        ]
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def iterate_indices(self, start: int, stop: int) -> Iterator[Array]:
        for rank, offsets in enumerate(zip(*map(self._positions.count_samples, (start, stop)))):
            if offsets[0] < offsets[1]:
                yield from map(self._create_rank_order(rank).get_indices, split_range(*offsets))

    def iterate_windows(self, rank: int, position: int) -> Iterator[ReadWindow]:
        offset = self._positions.count_samples(position)[rank]
        return self._get_rank_order(rank).iterate_windows(offset) if offset < self._sample_counts[rank] else iter(())


class BlockOrder:
    """The order for batches of a fixed size. `stages` ascend from position 0, and start before the epoch's end."""

    def __init__(self, sequence: BlockSequence, window_bytes: int, stages: Sequence[Stage]) -> None:
        self._stage_starts = [stage.start for stage in stages]
        all_slots = np.array([0]), np.array([sequence.blocks.sample_count])
        self._orders = [_StageOrder(sequence, window_bytes, stages[0], all_slots)]
        for stage in stages[1:]:
            ranges = self._orders[-1].find_remaining_ranges(stage.start)
            self._orders.append(_StageOrder(sequence, window_bytes, stage, ranges))

    def get_indices(self, positions: Array) -> Array:
        if (positions[1:] < positions[:-1]).any():  # repeats continue at the start of the epoch
            distinct_positions, selection = np.unique(positions, return_inverse=True)
            return self.get_indices(distinct_positions)[selection]
        parts = np.split(positions, positions.searchsorted(self._stage_starts[1:]))
        return np.concatenate([order.get_indices(part) for order, part in zip(self._orders, parts) if len(part)])

    def iterate_windows(self, rank: int, position: int) -> Iterator[ReadWindow]:
        return self._orders[-1].iterate_windows(rank, position)

    def iterate_indices(self, start: int, stop: int) -> Iterator[Array]:
        for order, first, last in zip(self._orders, self._stage_starts, [*self._stage_starts[1:], stop]):
            if max(start, first) < min(stop, last):
                yield from order.iterate_indices(max(start, first), min(stop, last))

"""A token budget in which ranks own blocks.

Blocks form groups that are the same in every epoch, and a batch lies within a group. A rank takes the batches of
consecutive groups, and shuffles them within windows of groups. Checkpoints depend on the exact output of this module.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from feedline.sampling.block_order import Stage
from feedline.sampling.block_sequence import FIRST_WINDOW_BYTES, BlockSequence, split_windows
from feedline.sampling.blocks import Blocks
from feedline.sampling.budget import BatchLimits, TokenBudget, encode_runs, shuffle_batches
from feedline.sampling.plan import ReadWindow
from feedline.sampling.ranges import concatenate_ranges, find_run_offsets, group_positions, remove_duplicates
from feedline.sampling.schedule import create_balance_error
from feedline.sampling.shuffle import derive_key, hash_indices
from feedline.tree.dtype_names import Array

# A rank also reads a group that it shares with each neighbor, and one for repeats. That adds at most a quarter.
_MIN_GROUPS_PER_RANK = 12
_MIN_GROUPS_PER_WINDOW = 4


class BlockBudget:
    """Applies `budget_class` to each group. The size of the groups suits an epoch that begins on `world_size` ranks."""

    def __init__(
        self,
        read_lengths: Callable[[Array | range], Array],
        blocks: Blocks,
        budget_class: Callable[[Array, BatchLimits], TokenBudget],
        limits: BatchLimits,
        window_bytes: int,
        world_size: int,
        is_shuffled: bool,
    ) -> None:
        self.read_lengths, self.window_bytes = read_lengths, window_bytes
        self._blocks, self._budget_class, self._limits = blocks, budget_class, limits
        block_ids = BlockSequence(blocks, 0 if is_shuffled else None).list_block_ids()
        byte_counts = blocks.byte_counts[block_ids]
        rank_bytes = int(byte_counts.sum()) // world_size
        max_bytes = min(window_bytes // _MIN_GROUPS_PER_WINDOW, rank_bytes // _MIN_GROUPS_PER_RANK, FIRST_WINDOW_BYTES)
        offsets = split_windows(byte_counts, max(max_bytes, 1))
        self.group_blocks = [block_ids[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
        self.group_bytes = np.add.reduceat(byte_counts, offsets[:-1])
        self._group_runs = blocks.get_run_offsets().searchsorted(block_ids[offsets[:-1]], "right").astype(np.uint64)
        self._size_runs = [
            encode_runs(np.diff(self._create_budget(group)[1].batch_offsets)) for group in range(len(offsets) - 1)
        ]

    def _create_budget(self, group: int) -> tuple[Array, TokenBudget]:
        parts = list(self._blocks.iterate_indices(self.group_blocks[group]))
        indices, lengths = np.concatenate(parts), np.concatenate(list(map(self.read_lengths, parts)))
        self._limits.check_lengths(lengths, indices)
        return indices, self._budget_class(lengths, self._limits)

    def shuffle_groups(self, key: int | None) -> Array:
        """Return the groups in an order that keeps those of one run of blocks adjacent."""
        runs = self._group_runs
        return np.argsort(runs if key is None else hash_indices(runs, derive_key(key, "groups")), kind="stable")

    def order_group(self, group: int, key: int | None) -> Array:
        """Return the samples of the group's batches, longest batch first."""
        indices, budget = self._create_budget(group)
        order, offsets = budget.plan_epoch(key)[0], budget.batch_offsets
        if key is not None:
            order = order[concatenate_ranges(shuffle_batches(offsets, key)[1], np.diff(offsets))]
        ordered_indices: Array = indices[order]
        return ordered_indices

    def list_batches(self, groups: Array) -> Array:
        """Return a row for each batch of `groups`: its group's index in them, its offset in the group, and its size."""
        parts = [np.empty((0, 3), np.int64)]
        for index, group in enumerate(groups.tolist()):
            sizes = np.repeat(*self._size_runs[group]).astype(np.int64)
            parts.append(np.stack([np.full(len(sizes), index), sizes.cumsum() - sizes, sizes], 1))
        return np.concatenate(parts)

    def get_batch_offsets(self) -> Array:
        """Return offsets with the batch sizes of every epoch, without planning one."""
        return np.append(0, self.list_batches(np.arange(len(self.group_blocks)))[:, 2].cumsum())


class BlockBudgetOrder:
    """The batches of one epoch. `stages` ascend from position 0."""

    def __init__(self, budget: BlockBudget, key: int | None, stages: Sequence[Stage]) -> None:
        self._budget, self._key, self._last_stage = budget, key, stages[-1]
        self._groups = budget.shuffle_groups(key)
        batches = budget.list_batches(self._groups)
        for stage in stages:
            first = self._find_batch(np.append(0, batches[:, 2].cumsum()), stage.start)
            batches = np.concatenate([batches[:first], self._assign_batches(batches[first:], stage)])
        self._batches, self.batch_offsets = batches, np.append(0, batches[:, 2].cumsum())
        self._last_batches = np.zeros(len(self._groups), np.int64)
        np.maximum.at(self._last_batches, batches[:, 0], np.arange(len(batches)))
        # The samples of each group that has been used, until its last batch is.
        self._group_orders: dict[int, Array] = {}

    @staticmethod
    def _find_batch(batch_offsets: Array, position: int) -> int:
        if batch_offsets[index := int(batch_offsets.searchsorted(position))] != position:
            raise ValueError(f"state_dict is invalid: no batch of its epoch starts at position {position}")
        return index

    def _assign_batches(self, batches: Array, stage: Stage) -> Array:
        """Return `batches` in the order of the schedule, in which the ranks take turns."""
        world_size = stage.world_size
        if stage.remainder == "balance":
            batches = _split_batches(batches, world_size)
        batches = batches[np.lexsort((self._hash_batches(batches, "ranks"), batches[:, 0]))]
        count = len(batches) - len(batches) % world_size if stage.remainder == "drop" else len(batches)
        assigned, start = batches.copy(), 0
        for rank in range(min(world_size, count)):
            own_batches = batches[start : (start := start + len(range(rank, count, world_size)))]
            if self._key is not None:
                windows = self._find_windows(own_batches[:, 0])
                own_batches = own_batches[np.lexsort((self._hash_batches(own_batches, "windows"), windows))]
            assigned[rank:count:world_size] = own_batches
        return assigned

    def _hash_batches(self, batches: Array, label: str) -> Array:
        if self._key is None:
            return batches[:, 1]
        return hash_indices((batches[:, 0] << 32 | batches[:, 1]).astype(np.uint64), derive_key(self._key, label))

    def _find_windows(self, group_indices: Array) -> Array:
        """Return the window of each batch of a rank, given the index of its group."""
        distinct_indices, selection = np.unique(group_indices, return_inverse=True)
        offsets = split_windows(self._budget.group_bytes[self._groups[distinct_indices]], self._budget.window_bytes)
        return offsets.searchsorted(selection, "right")

    def _order_group(self, index: int) -> Array:
        key = None if self._key is None else derive_key(self._key, "group", index)
        return self._budget.order_group(int(self._groups[index]), key)

    def iterate_indices(self, start: int, stop: int) -> Iterator[Array]:
        batches = self._batches[
            self._find_batch(self.batch_offsets, start) : self._find_batch(self.batch_offsets, stop)
        ]
        for index, selection in group_positions(batches[:, 0]):
            yield self._order_group(index)[concatenate_ranges(batches[selection, 1], batches[selection, 2])]

    def get_indices(self, positions: Array) -> Array:
        batch_indices = self.batch_offsets.searchsorted(positions, "right") - 1
        offsets = self._batches[batch_indices, 1] + positions - self.batch_offsets[batch_indices]
        indices, first_batch = np.empty(len(positions), np.int64), batch_indices.min()
        orders = {index: each for index, each in self._group_orders.items() if self._last_batches[index] >= first_batch}
        for index, selection in group_positions(self._batches[batch_indices, 0]):
            if index not in orders:
                orders[index] = self._order_group(index)
            indices[selection] = orders[index][offsets[selection]]
        self._group_orders = orders
        return indices

    def iterate_windows(self, rank: int, position: int) -> Iterator[ReadWindow]:
        stage = self._last_stage
        first, stop = self._find_batch(self.batch_offsets, stage.start), len(self._batches)
        stop -= (stop - first) % stage.world_size if stage.remainder == "drop" else 0
        batches = self._batches[first + rank : stop : stage.world_size]
        windows = batches[:, 0] if self._key is None else self._find_windows(batches[:, 0])
        done_count = len(range(first + rank, self._find_batch(self.batch_offsets, position), stage.world_size))
        batches, sample_count = batches[done_count:], 0
        for start, stop in itertools.pairwise(find_run_offsets(windows[done_count:]).tolist()):
            sample_count += int(batches[start:stop, 2].sum())
            groups = self._groups[remove_duplicates(batches[start:stop, 0])].tolist()
            yield ReadWindow(sample_count, np.concatenate([self._budget.group_blocks[group] for group in groups]))


def _split_batches(batches: Array, world_size: int) -> Array:
    """Halve the largest batches until `world_size` divides their count."""
    while missing_count := -len(batches) % world_size:
        largest = np.argsort(-batches[:, 2], kind="stable")[:missing_count]
        if not len(largest := largest[batches[largest, 2] > 1]):
            raise create_balance_error(len(batches), world_size, -(-len(batches) // world_size))
        halves, batches = batches[largest], batches.copy()
        batches[largest, 2] //= 2
        halves[:, 1] += batches[largest, 2]
        halves[:, 2] -= batches[largest, 2]
        batches = np.concatenate([batches, halves])
    return batches

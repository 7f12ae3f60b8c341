"""Plan a token budget one window of samples at a time, so that memory does not grow with the dataset.

A window is every `window_count`-th block of samples, so each resembles the whole dataset even if that is sorted.
A batch lies within one window. An epoch visits the windows in turn, in a shuffled order.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.sampling.budget import BatchLimits, TokenBudget, encode_runs, shuffle_batches
from feedline.sampling.recent_cache import RecentCache
from feedline.sampling.schedule import BatchOffsets
from feedline.sampling.shuffle import derive_key, permute_positions
from feedline.tree.dtype_names import Array

# Checkpoints depend on both.
WINDOW_SIZE = 1 << 22
_BLOCK_SIZE = 256
_READ_SIZE = 1 << 16

# For each window: its distinct batch sizes in turn, and the number of batches of each.
SizeRuns = list[tuple[Array, Array]]


class BudgetOrder(NamedTuple):
    batch_offsets: BatchOffsets
    # Maps positions in the epoch to sample indices.
    get_indices: Callable[[Array], Array]


class WindowedBudget:
    """Applies `budget_class` to windows of about `window_size` samples. None makes one window of all samples."""

    def __init__(
        self,
        read_lengths: Callable[[Array | range], Array],
        sample_count: int,
        budget_class: Callable[[Array, BatchLimits], TokenBudget],
        limits: BatchLimits,
        window_size: int | None,
        load_size_runs: Callable[[Callable[[], SizeRuns]], SizeRuns] = operator.call,
    ) -> None:
        """`load_size_runs` may return a stored result of its argument, which plans every window."""
        self.read_lengths, self._sample_count = read_lengths, sample_count
        self._budget_class, self._limits = budget_class, limits
        self._window_count = max(-(-sample_count // window_size), 1) if window_size else 1
        self._window_plans = RecentCache[tuple[Array, Array]](min(self._window_count, 2))
        self._only_budget = self._create_budget(0) if self._window_count == 1 else None
        self._size_runs = [] if self._only_budget else load_size_runs(self._compute_size_runs)

    def _compute_size_runs(self) -> SizeRuns:
        """A window's batch sizes are the same in every epoch, and few are distinct."""
        return [encode_runs(np.diff(self._create_budget(window).batch_offsets)) for window in range(self._window_count)]

    def _get_sample_indices(self, window: int, local_indices: Array) -> Array:
        skipped_block_counts = local_indices // _BLOCK_SIZE * (self._window_count - 1) + window
        indices: Array = local_indices + skipped_block_counts * _BLOCK_SIZE
        return indices

    def _create_budget(self, window: int) -> TokenBudget:
        cycle_count, tail_size = divmod(self._sample_count, self._window_count * _BLOCK_SIZE)
        size = cycle_count * _BLOCK_SIZE + min(max(tail_size - window * _BLOCK_SIZE, 0), _BLOCK_SIZE)
        parts = [np.empty(0, np.int64)]
        for start in range(0, size, _READ_SIZE):
            indices: Array | range = range(start, min(start + _READ_SIZE, size))
            if self._window_count > 1:
                indices = self._get_sample_indices(window, np.arange(start, start + len(indices)))
            parts.append(self.read_lengths(indices))
            self._limits.check_lengths(parts[-1], indices)
        lengths = np.concatenate(parts)
        del parts
        return self._budget_class(lengths, self._limits)

    def _plan_window(self, window: int, key: int | None) -> tuple[Array, Array]:
        return self._window_plans.get_or_create(
            (window, key), lambda: (self._only_budget or self._create_budget(window)).plan_epoch(key)
        )

    def get_batch_offsets(self) -> BatchOffsets:
        """Return offsets with the batch sizes of every epoch, without planning one."""
        return self._only_budget.batch_offsets if self._only_budget else _WindowedOffsets(self._size_runs, None)

    def plan_epoch(self, key: int | None) -> BudgetOrder:
        if self._only_budget:
            order, batch_offsets = self._plan_window(0, key)
            return BudgetOrder(batch_offsets, lambda positions: order[positions].astype(np.int64, copy=False))
        offsets = _WindowedOffsets(self._size_runs, key)

        def get_indices(positions: Array) -> Array:
            indices = np.empty(len(positions), np.int64)
            for slot, is_selected in _group_by_slot(offsets.first_positions, positions):
                window = offsets.windows[slot]
                order = self._plan_window(window, _derive_window_key(key, window))[0]
                local_indices = order[positions[is_selected] - offsets.first_positions[slot]]
                indices[is_selected] = self._get_sample_indices(window, local_indices.astype(np.int64))
            return indices

        return BudgetOrder(offsets, get_indices)


class _WindowedOffsets:
    """The `BatchOffsets` of one epoch. `windows[slot]` is the window that it visits in turn number `slot`."""

    def __init__(self, size_runs: SizeRuns, key: int | None) -> None:
        self._size_runs, self._key = size_runs, key
        slots = np.arange(len(size_runs))
        order = slots if key is None else permute_positions(slots, len(slots), derive_key(key, "windows"))
        self.windows: list[int] = order.tolist()
        runs = [size_runs[window] for window in self.windows]
        self.first_positions = np.cumsum([0, *(sizes @ counts for sizes, counts in runs)])
        self._first_batches = np.cumsum([0, *(counts.sum() for _, counts in runs)])
        self._slot_offsets = RecentCache[Array](3)

    def _get_slot_offsets(self, slot: int) -> Array:
        def compute_offsets() -> Array:
            window = self.windows[slot]
            offsets: Array = np.concatenate([[0], np.repeat(*self._size_runs[window]).cumsum()])
            key = _derive_window_key(self._key, window)
            return int(self.first_positions[slot]) + (offsets if key is None else shuffle_batches(offsets, key)[0])

        return self._slot_offsets.get_or_create(slot, compute_offsets)

    def __len__(self) -> int:
        return int(self._first_batches[-1]) + 1

    def __getitem__(self, batch_indices: Any) -> Any:
        batch_indices = np.asarray(batch_indices)
        offsets = np.empty(batch_indices.shape, np.int64)
        for slot, is_selected in _group_by_slot(self._first_batches, batch_indices):
            offsets[is_selected] = self._get_slot_offsets(slot)[batch_indices[is_selected] - self._first_batches[slot]]
        return offsets


def _derive_window_key(key: int | None, window: int) -> int | None:
    return None if key is None else derive_key(key, "window", window)


def _group_by_slot(bounds: Array, values: Array) -> Iterator[tuple[int, Array]]:
    """Yield each slot whose range in `bounds` has some of `values`, and their mask. The last range has its end."""
    slots = np.searchsorted(bounds[1:-1], values, "right")
    for slot in np.flatnonzero(np.bincount(np.ravel(slots))).tolist():
        yield slot, slots == slot

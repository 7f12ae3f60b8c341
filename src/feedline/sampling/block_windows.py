"""The order in which one rank receives its slots: window by window, and within a window from all blocks at once.

Each block gives its slots in ascending order. So what remains after any prefix is again a few ranges of slots.
Checkpoints depend on the exact output of this module, and on its constants.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.sampling.block_sequence import BlockSequence, split_windows
from feedline.sampling.plan import ReadWindow
from feedline.sampling.ranges import concatenate_ranges
from feedline.sampling.shuffle import derive_key, hash_indices, permute_positions
from feedline.tree.dtype_names import Array

# A window is shuffled in rounds of about this many samples, which each take their share of every block.
_ROUND_SIZE = 1 << 14


class _Round(NamedTuple):
    # The rank's samples before this round.
    start: int
    # The slices of the window, and how many slots of each the earlier rounds took.
    selection: slice
    taken_counts: Array
    # For each slot of the round: its slice within the window, its offset in that slice, and its turn in the round.
    slice_indices: Array
    offsets: Array
    turns: Array


class RankOrder:
    """Orders the slots in the ranges with `starts` and `counts`. An offset counts the samples of this rank."""

    def __init__(self, sequence: BlockSequence, starts: Array, counts: Array, window_bytes: int) -> None:
        self._sequence, self._slices = sequence, sequence.split_ranges(starts, counts)
        if sequence.key is None:
            self._window_slices = np.arange(len(self._slices.counts) + 1)
        else:
            self._window_slices = split_windows(sequence.blocks.byte_counts[self._slices.block_ids], window_bytes)
        self._window_offsets = np.append(0, self._slices.counts.cumsum())[self._window_slices]
        # The first offset and the sample indices of the round that was used last.
        self._recent_round: tuple[int, Array] = 0, np.empty(0, np.int64)

    def _find_window(self, offset: int) -> int:
        return int(self._window_offsets.searchsorted(offset, "right")) - 1

    def _create_round(self, offset: int) -> _Round:
        window, key = self._find_window(offset), self._sequence.key
        selection, window_start = slice(*self._window_slices[window : window + 2]), int(self._window_offsets[window])
        slices = self._slices.select(selection)
        round_count = -(-int(slices.counts.sum()) // _ROUND_SIZE)
        phases = (hash_indices(slices.first_slots.astype(np.uint64), key or 0) % round_count).astype(np.int64)
        count_taken = functools.partial(_count_taken_slots, slices.counts, phases, round_count)
        index = bisect.bisect_right(range(round_count), offset - window_start, key=lambda each: count_taken(each).sum())
        taken_counts = count_taken(index - 1)
        counts = count_taken(index) - taken_counts
        slice_indices = np.arange(len(counts)).repeat(counts)
        turns = np.arange(size := len(slice_indices))
        if key is not None and len(counts) > 1:
            turns = permute_positions(turns, size, derive_key(key, "round", int(slices.first_slots[0]), index))
            bases = slice_indices * size
            turns = np.sort(bases + turns) - bases
        start = window_start + int(taken_counts.sum())
        return _Round(start, selection, taken_counts, slice_indices, concatenate_ranges(taken_counts, counts), turns)

    def _get_round_indices(self, offset: int) -> tuple[int, Array]:
        start, indices = self._recent_round
        if not start <= offset < start + len(indices):
            start, selection, _, slice_indices, offsets, turns = self._create_round(offset)
            slices, indices = self._slices.select(selection), np.empty(len(turns), np.int64)
            offsets = offsets + slices.skipped_counts[slice_indices]
            indices[turns] = self._sequence.get_block_indices(slices.block_ids, slice_indices, offsets)
            self._recent_round = start, indices
        return start, indices

    def get_indices(self, offsets: Array) -> Array:
        """Return the samples at the ascending `offsets`."""
        parts, done_count = [], 0
        while done_count < len(offsets):
            start, indices = self._get_round_indices(int(offsets[done_count]))
            stop = int(offsets.searchsorted(start + len(indices)))
            parts.append(indices[offsets[done_count:stop] - start])
            done_count = stop
        return np.concatenate(parts)

    def _find_remaining_slices(self, offset: int) -> tuple[Array, Array]:
        """Return the indices of the slices that have slots from `offset` on, and how many of each precede it."""
        start, selection, round_counts, slice_indices, _, turns = self._create_round(offset)
        taken_counts = self._slices.counts.copy()
        taken_counts[selection.stop :] = 0
        taken_counts[selection] = round_counts
        np.add.at(taken_counts[selection], slice_indices[turns < offset - start], 1)
        remaining = np.flatnonzero(taken_counts < self._slices.counts)
        return remaining, taken_counts[remaining]

    def find_remaining_ranges(self, offset: int) -> tuple[Array, Array]:
        """Return the starts and counts of the slots from `offset` on, of which there must be some."""
        remaining, taken_counts = self._find_remaining_slices(offset)
        starts = self._slices.first_slots[remaining] + taken_counts
        counts = self._slices.counts[remaining] - taken_counts
        first_indices = np.flatnonzero(np.append(True, starts[1:] != (starts + counts)[:-1]))
        return starts[first_indices], np.add.reduceat(counts, first_indices)

    def iterate_windows(self, offset: int) -> Iterator[ReadWindow]:
        """Yield the windows from `offset` on, without the blocks that are exhausted by then."""
        remaining = self._find_remaining_slices(offset)[0]
        for window in range(self._find_window(offset), len(self._window_offsets) - 1):
            slice_indices = remaining[slice(*remaining.searchsorted(self._window_slices[window : window + 2]))]
            yield ReadWindow(int(self._window_offsets[window + 1]) - offset, self._slices.block_ids[slice_indices])


def _count_taken_slots(counts: Array, phases: Array, round_count: int, round_index: int) -> Array:
    taken_counts: Array = (counts * round_index + phases) // round_count
    return taken_counts

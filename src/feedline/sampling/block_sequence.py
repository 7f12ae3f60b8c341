"""Blocks end to end in a shuffled order, each with its samples shuffled. A slot is an index into that sequence.

Checkpoints depend on the exact output of this module, and on its constants.
"""

import itertools
from typing import NamedTuple

import numpy as np

from feedline.sampling.blocks import Blocks
from feedline.sampling.ranges import concatenate_ranges, find_run_offsets
from feedline.sampling.shuffle import RangePermutations, derive_key, hash_indices, permute_positions
from feedline.tree.dtype_names import Array

# Only the first slot of every so many runs is kept, so that millions of blocks take little memory.
_RUNS_PER_ENTRY = 64
_ENTRIES_PER_PASS = 1024
# The first batch waits for the whole first window. Later windows double, up to the requested size.
FIRST_WINDOW_BYTES = 128 << 20


class BlockSlices(NamedTuple):
    """Ranges of slots that each lie in one block, and begin `skipped_counts` slots into it."""

    block_ids: Array
    first_slots: Array
    counts: Array
    skipped_counts: Array

    def select(self, selection: slice | Array) -> "BlockSlices":
        return BlockSlices(*(column[selection] for column in self))


class BlockSequence:
    """With `key=None`, nothing is shuffled."""

    def __init__(self, blocks: Blocks, key: int | None) -> None:
        self.blocks, self.key = blocks, key
        self._run_count = len(blocks) if blocks.run_offsets is None else len(blocks.run_offsets) - 1
        entry_count, slot_counts = -(-self._run_count // _RUNS_PER_ENTRY), [np.zeros(1, np.int64)]
        for start in range(0, entry_count, _ENTRIES_PER_PASS):
            first_ids, stop_ids = self._get_runs(np.arange(start, min(start + _ENTRIES_PER_PASS, entry_count)))
            sizes = blocks.offsets[stop_ids] - blocks.offsets[first_ids]
            slot_counts.append(np.add.reduceat(sizes, np.arange(0, len(sizes), _RUNS_PER_ENTRY)))
        self._entry_slots = np.concatenate(slot_counts).cumsum()

    def _get_runs(self, entries: Array) -> tuple[Array, Array]:
        """Return the first block and the end of each run of `entries`."""
        starts, run_offsets = entries * _RUNS_PER_ENTRY, self.blocks.run_offsets
        runs = concatenate_ranges(starts, np.minimum(self._run_count - starts, _RUNS_PER_ENTRY))
        if self.key is not None:
            runs = permute_positions(runs, self._run_count, derive_key(self.key, "blocks"))
        return (runs, runs + 1) if run_offsets is None else (run_offsets[runs], run_offsets[runs + 1])

    def _list_blocks(self, entries: Array) -> tuple[Array, Array]:
        """Return the blocks of the ascending `entries`, and the first slot of each."""
        first_ids, stop_ids = self._get_runs(entries)
        block_ids = concatenate_ranges(first_ids, stop_ids - first_ids)
        block_counts = np.add.reduceat(stop_ids - first_ids, np.arange(0, len(first_ids), _RUNS_PER_ENTRY))
        sizes = self.blocks.get_sizes(block_ids)
        starts = sizes.cumsum() - sizes
        shifts = self._entry_slots[entries] - starts[block_counts.cumsum() - block_counts]
        return block_ids, starts + shifts.repeat(block_counts)

    def _find_entries(self, slots: Array) -> Array:
        return self._entry_slots.searchsorted(slots, "right") - 1

    def split_ranges(self, starts: Array, counts: Array) -> BlockSlices:
        """Cut the nonempty ranges of slots at the boundaries of blocks."""
        stops, first_entries = starts + counts, self._find_entries(starts)
        entries = concatenate_ranges(first_entries, self._find_entries(stops - 1) - first_entries + 1)
        block_ids, block_starts = self._list_blocks(np.unique(entries))
        first_indices = block_starts.searchsorted(starts, "right") - 1
        block_counts = block_starts.searchsorted(stops) - first_indices
        indices = concatenate_ranges(first_indices, block_counts)
        block_ids, block_starts = block_ids[indices], block_starts[indices]
        first_slots = np.maximum(block_starts, starts.repeat(block_counts))
        stop_slots = np.minimum(block_starts + self.blocks.get_sizes(block_ids), stops.repeat(block_counts))
        slices = BlockSlices(block_ids, first_slots, stop_slots - first_slots, first_slots - block_starts)
        return slices.select(slices.counts > 0)

    def list_block_ids(self) -> Array:
        """Return the blocks that have samples, in order."""
        size = self.blocks.sample_count
        return self.split_ranges(np.array([0]), np.array([size])).block_ids if size else np.empty(0, np.int64)

    def get_indices(self, slots: Array) -> Array:
        block_ids, block_starts = self._list_blocks(np.unique(self._find_entries(slots)))
        selection = block_starts.searchsorted(slots, "right") - 1
        return self.get_block_indices(block_ids, selection, slots - block_starts[selection])

    def get_block_indices(self, block_ids: Array, selection: Array, offsets: Array) -> Array:
        """Return the samples that are `offsets` slots into the blocks `block_ids[selection]`."""
        if self.key is not None:
            keys = hash_indices(block_ids.astype(np.uint64), self.key)
            sizes = np.maximum(self.blocks.get_sizes(block_ids), 1)
            offsets = RangePermutations(sizes, keys).permute_positions(selection, offsets)
        return self.blocks.get_indices(self.blocks.offsets[block_ids][selection] + offsets)


def split_windows(byte_counts: Array, window_bytes: int) -> Array:
    """Return the offsets that divide items into windows. One exceeds `window_bytes` by less than its last item."""
    starts = byte_counts.cumsum() - byte_counts
    first_bytes, remaining_bytes = [0], int(byte_counts.sum())
    for size in (FIRST_WINDOW_BYTES << shift for shift in itertools.count()):
        if size >= window_bytes or remaining_bytes <= 2 * size:
            break
        first_bytes.append(first_bytes[-1] + size)
        remaining_bytes -= size
    # The others are equal, because a small last window would end the epoch on a few blocks.
    size = max(-(-remaining_bytes // max(-(-remaining_bytes // window_bytes), 1)), 1)
    windows = np.searchsorted(first_bytes, starts, "right") + np.maximum(starts - first_bytes[-1], 0) // size
    return find_run_offsets(windows)

"""Choose which sequences share a row.

The search runs on the histogram of lengths, not on sequences: it finds a pattern of lengths that fills a
row, and uses it for many rows at once. Its cost grows with the number of distinct lengths.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from feedline.sampling.ranges import concatenate_ranges
from feedline.tree.dtype_names import Array

_MAX_PAIR_CANDIDATES = 24
_REPEAT_BLOCK_SIZE = 1 << 18


class _LengthHistogram:
    """The count of unassigned segments of each length."""

    def __init__(self, length_counts: Array) -> None:
        self.lengths: list[int] = np.flatnonzero(length_counts).tolist()
        self.counts: dict[int, int] = dict(zip(self.lengths, length_counts[self.lengths].tolist()))
        self.segment_count = int(length_counts.sum())
        self.token_count = sum(length * count for length, count in self.counts.items())

    def remove_segments(self, length: int, count: int) -> None:
        self.segment_count -= count
        self.token_count -= count * length
        self.counts[length] -= count
        if not self.counts[length]:
            del self.counts[length], self.lengths[bisect.bisect_left(self.lengths, length)]

    def find_nearest_length(self, target: float, limit: int) -> int:
        index = bisect.bisect_left(self.lengths, target)
        neighbors = [length for length in self.lengths[max(index - 1, 0) : index + 1] if length <= limit]
        return min(neighbors, key=lambda length: abs(length - target))

    def find_pair_with_sum(self, total: int) -> int | None:
        """Return the longer of two lengths that add up to `total`."""
        index = bisect.bisect_left(self.lengths, total / 2)
        for length in self.lengths[index : index + _MAX_PAIR_CANDIDATES]:
            if self.counts.get(total - length, 0) > (2 * length == total):
                return length
        return None

    def take_row_pattern(self, capacity: int) -> dict[int, int]:
        """Take segments for one row: the longest, which is the hardest to fit, and then average ones,
        chosen so that the last of them fills the row exactly."""
        pattern: dict[int, int] = {}
        length, count = self.lengths[-1], 1
        while True:
            self.remove_segments(length, count)
            pattern[length] = pattern.get(length, 0) + count
            capacity -= length * count
            if not self.lengths or capacity < self.lengths[0]:
                return pattern
            length, count = self._choose_next_length(capacity)

    def _choose_next_length(self, capacity: int) -> tuple[int, int]:
        if capacity in self.counts:
            return capacity, 1
        shortest, longest = self.lengths[0], self.lengths[-1]
        if capacity <= 2 * longest and (length := self.find_pair_with_sum(capacity)):
            return length, 1
        segment_count = max(round(capacity * self.segment_count / self.token_count), -(-capacity // longest))
        segment_count = max(min(segment_count, capacity // shortest), 1)
        if segment_count == 1:
            return self.lengths[bisect.bisect_right(self.lengths, capacity) - 1], 1
        length = self.find_nearest_length(capacity / segment_count, capacity)
        return length, max(min(segment_count - 2, self.counts[length], capacity // length - 2), 1)


class RowPatterns:
    """The rows for `length_counts[n]` segments of each length `n` from 1, in order, and the slot of each segment.

    Slots are numbered through all rows. Checkpoints depend on them, so they must not change between releases.
    """

    def __init__(self, length_counts: Array, capacity: int) -> None:
        histogram = _LengthHistogram(length_counts)
        # A segment's rank is its index in a stable sort by length.
        self._next_ranks = length_counts.cumsum() - length_counts
        next_ranks = dict(zip(histogram.lengths, self._next_ranks[histogram.lengths].tolist()))
        entries, row_sizes, repeats, slot_count = [], [], [], 0
        while histogram.segment_count:
            pattern = histogram.take_row_pattern(capacity)
            extra_row_count = min(histogram.counts.get(length, 0) // count for length, count in pattern.items())
            slot, row_size = slot_count, sum(pattern.values())
            for length, count in pattern.items():
                if extra_row_count:
                    histogram.remove_segments(length, extra_row_count * count)
                entries.append((next_ranks[length], slot, count, row_size - count))
                next_ranks[length] += (extra_row_count + 1) * count
                slot += count
            row_sizes.append(row_size)
            repeats.append(extra_row_count + 1)
            slot_count += row_size * (extra_row_count + 1)
        # For each length in each pattern: its first rank and slot, and how many of a row's slots it has and skips.
        self._entries = np.array(sorted(entries), np.int64).reshape(-1, 4).T.copy()
        self._row_sizes, self._repeats = np.array(row_sizes, np.int64), np.array(repeats, np.int64)
        self.row_count, self.slot_count = sum(repeats), slot_count

    def write_row_offsets(self, output: Array, first_slot: int) -> None:
        """Write the first slot of each row, and the end of the last row, counting from `first_slot`."""
        output[0] = first_slot
        for start, patterns, _ in iter_repeats(self._repeats):
            output[start + 1 : start + 1 + len(patterns)] = self._row_sizes[patterns].cumsum() + int(output[start])

    def assign_slots(self, lengths: Array) -> tuple[Array, Array]:
        """Return the indices of the nonzero `lengths`, and their slots. Successive calls take successive segments."""
        counts = np.bincount(lengths, minlength=len(self._next_ranks))
        order = lengths.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")[counts[0] :]
        counts[0] = 0
        ranks = concatenate_ranges(self._next_ranks, counts)
        self._next_ranks += counts
        first_ranks, first_slots, slot_counts, skip_counts = self._entries
        entry_sizes = np.diff(ranks.searchsorted(first_ranks), append=len(ranks))
        ranks -= first_ranks.repeat(entry_sizes)
        slots = ranks // slot_counts.repeat(entry_sizes)
        slots *= skip_counts.repeat(entry_sizes)
        slots += ranks
        slots += first_slots.repeat(entry_sizes)
        return order, slots


def iter_repeats(counts: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield blocks of `np.arange(len(counts)).repeat(counts)`: the block's offset, values, and each value's ordinal."""
    ends = counts.cumsum()
    for start in range(0, int(ends[-1]) if len(ends) else 0, _REPEAT_BLOCK_SIZE):
        stop = start + _REPEAT_BLOCK_SIZE
        first, last = ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1
        skipped_counts = np.maximum(start - ends[first:last] + counts[first:last], 0)
        block_counts = counts[first:last] - skipped_counts - np.maximum(ends[first:last] - stop, 0)
        values = np.arange(first, first + len(block_counts)).repeat(block_counts)
        yield start, values, concatenate_ranges(skipped_counts, block_counts)

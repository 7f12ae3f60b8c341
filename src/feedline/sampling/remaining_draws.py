"""The draws that a source of a mix has not given yet.

A shuffled epoch that is interrupted has given an arbitrary subset of its draws, which a bitmap records.
"""

import numpy as np

from feedline.tree.dtype_names import Array

_WORD_BITS = 64
_WORD_DTYPE = np.dtype("<u8")
_SLICE_SIZE = 1 << 16


class RemainingDraws:
    """The integers from `start` on, except each `start + i` for which bit `i` of `bitmap` is set.

    `start` and the number of bits are multiples of 64. Within a byte, the lowest bit is the first.
    """

    def __init__(self, start: int = 0, bitmap: bytes = b"") -> None:
        if start < 0 or start % _WORD_BITS:
            raise ValueError(f"start must be a multiple of {_WORD_BITS} from 0 up, found {start}")
        self.start, self.bitmap, self.stop = start, bitmap, start + 8 * len(bitmap)
        free_counts = _WORD_BITS - np.bitwise_count(np.frombuffer(bitmap, _WORD_DTYPE))
        self._first_turns = np.concatenate([[0], free_counts.cumsum(dtype=np.int64)])

    def select_draws(self, turns: Array) -> Array:
        """Return the remaining draws at the indices `turns`, in their ascending order."""
        free_count = int(self._first_turns[-1])
        draws = turns + (self.stop - free_count)
        if not free_count:
            return draws
        words, inside = np.frombuffer(self.bitmap, _WORD_DTYPE), np.flatnonzero(turns < free_count)
        for start in range(0, len(inside), _SLICE_SIZE):
            positions = inside[start : start + _SLICE_SIZE]
            word_indices = np.searchsorted(self._first_turns, turns[positions], "right") - 1
            ranks, free_bits = turns[positions] - self._first_turns[word_indices], ~words[word_indices]
            # A binary search for the largest shift below which the word has at most `rank` free bits.
            shifts = np.zeros(len(positions), np.uint64)
            for step in (32, 16, 8, 4, 2, 1):
                lower_counts = np.bitwise_count(free_bits << (_WORD_BITS - step - shifts))
                shifts += (lower_counts <= ranks) * np.uint64(step)
            draws[positions] = self.start + word_indices * _WORD_BITS + shifts.astype(np.int64)
        return draws


class DrawRemover:
    """Removes from `draws` all before the index `first_turn`, and any of those up to the index `stop_turn`."""

    def __init__(self, draws: RemainingDraws, first_turn: int, stop_turn: int) -> None:
        first_draw, stop_draw = draws.select_draws(np.array([first_turn, stop_turn])).tolist()
        self._start = first_draw - first_draw % _WORD_BITS
        self._words = np.zeros((max(stop_draw, draws.stop) - self._start) // _WORD_BITS + 1, _WORD_DTYPE)
        kept_words = np.frombuffer(draws.bitmap, _WORD_DTYPE)[(self._start - draws.start) // _WORD_BITS :]
        self._words[: len(kept_words)] = kept_words
        self.remove_draws(np.arange(self._start, first_draw))

    def remove_draws(self, draws: Array) -> None:
        word_indices, shifts = np.divmod(draws - self._start, _WORD_BITS)
        np.bitwise_or.at(self._words, word_indices, np.uint64(1) << shifts.astype(np.uint64))

    def get_remaining_draws(self) -> RemainingDraws:
        full_count = len(self._words) - len(np.trim_zeros(~self._words, "f"))
        words = np.trim_zeros(self._words[full_count:], "b")
        return RemainingDraws(self._start + full_count * _WORD_BITS, words.tobytes())

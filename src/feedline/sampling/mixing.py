"""Interleave sources in fixed proportions, by arithmetic on the row index."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from feedline.sampling.remaining_draws import DrawRemover, RemainingDraws
from feedline.sampling.shuffle import derive_key, permute_positions
from feedline.tree.dtype_names import Array

SourceRows = tuple[int, Array, Array]
# Maps positions in a pass, and the key of that pass, to indices into the source.
PassOrder = Callable[[Array, int], Array]


class MixOrigin(NamedTuple):
    """The row at which a mix continued with other weights or sources, and what each source had left to give."""

    epoch: int
    first_index: int
    # For each source, the number that seeds its passes. It stays the same when sources are added before it.
    source_ids: tuple[int, ...]
    remaining_draws: tuple[RemainingDraws, ...]


class Interleaving:
    """An endless stream of rows in which every prefix has the weights' proportions, within one row
    for each source. A source is drawn in shuffled passes, so it is exhausted before it repeats.

    Draw `d` of a source is position `d % size` of its pass `d // size`. Rows count from the start of epoch 0.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        seed: int,
        epoch_size: int,
        origin: MixOrigin | None,
        pass_orders: Sequence[PassOrder | None] = (),
    ) -> None:
        if len(weights) != len(sizes):
            raise ValueError(f"len(datasets) is {len(sizes)}, but len(weights) is {len(weights)}")
        if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
            raise ValueError(f"weights must be finite, not negative and not all zero; found {list(weights)}")
        for source, (size, weight) in enumerate(zip(sizes, weights)):
            if weight and not size:
                raise ValueError(f"datasets[{source}] is empty, but weights[{source}] is {weight}")
        self.sizes, self._seed, self._fractions = sizes, seed, compute_fractions(weights)
        self.pass_orders = pass_orders or [None] * len(sizes)
        self.origin = origin or MixOrigin(0, 0, tuple(range(len(sizes))), (RemainingDraws(),) * len(sizes))
        self._epoch_size, self._first_row = epoch_size, self.origin.epoch * epoch_size + self.origin.first_index

    def locate_rows(self, epoch: int, indices: Array) -> Iterator[SourceRows]:
        """Yield sources that occur in these rows: a source's index, positions in `indices`, and the indices into it."""
        rows = indices + epoch * self._epoch_size
        if self._first_row and (is_earlier := rows < self._first_row).any():  # these are the rows of a new mix
            for source, positions, draws in self._locate_turns(rows[is_earlier], np.flatnonzero(is_earlier)):
                yield source, positions, self._get_source_indices(source, draws)
        for source, positions, draws in self._locate_draws(rows):
            yield source, positions, self._get_source_indices(source, draws)

    def _locate_draws(self, rows: Array) -> Iterator[SourceRows]:
        """Like `locate_rows`, with draws in place of indices, and without the rows before the origin."""
        positions = np.arange(len(rows))
        if self._first_row:
            positions = np.flatnonzero(rows >= self._first_row)
            rows = rows[positions] - self._first_row
        for source, source_positions, turns in self._locate_turns(rows, positions):
            yield source, source_positions, self.origin.remaining_draws[source].select_draws(turns)

    def _locate_turns(self, rows: Array, positions: Array) -> Iterator[SourceRows]:
        """Yield each source, its part of `positions`, and how many of its rows precede each in the stream."""
        for source, fraction in self._fractions:
            turns = _scale_counts(rows, fraction)
            is_selected = _scale_counts(rows + 1, fraction) > turns
            if is_selected.any():
                yield source, positions[is_selected], turns[is_selected]
            positions, rows = positions[~is_selected], (rows - turns)[~is_selected]

    def count_turns(self, epoch: int) -> list[int]:
        """Return the number of rows of each source from the origin to the start of `epoch`."""
        return [int(counts[0]) for counts in self._count_turns(epoch, np.zeros(1, np.int64))]

    def _count_turns(self, epoch: int, indices: Array) -> list[Array]:
        row_counts = np.maximum(indices + (epoch * self._epoch_size - self._first_row), 0)
        counts = [np.zeros_like(row_counts)] * len(self.sizes)
        for source, fraction in self._fractions:
            counts[source] = _scale_counts(row_counts, fraction)
            row_counts = row_counts - counts[source]
        return counts

    def count_draws(self, epoch: int, indices: Array) -> list[Array]:
        """Return the next draw of each source at each of these rows."""
        turns = self._count_turns(epoch, indices)
        return [draws.select_draws(each) for draws, each in zip(self.origin.remaining_draws, turns)]

    def find_remaining_draws(self, epoch: int, index_blocks: Iterable[Array]) -> list[RemainingDraws]:
        """Return what each source has left after the epochs before `epoch`, and the rows `index_blocks` of it."""
        turn_ranges = zip(self.count_turns(epoch), self.count_turns(epoch + 1))
        removers = [DrawRemover(draws, *turns) for draws, turns in zip(self.origin.remaining_draws, turn_ranges)]
        for indices in index_blocks:
            for source, _, draws in self._locate_draws(indices + epoch * self._epoch_size):
                removers[source].remove_draws(draws)
        return [remover.get_remaining_draws() for remover in removers]

    def _get_source_indices(self, source: int, draws: Array) -> Array:
        size, source_id = self.sizes[source], self.origin.source_ids[source]
        order = self.pass_orders[source]
        passes, indices = np.divmod(draws, size)
        for pass_index in np.unique(passes).tolist():
            in_pass = passes == pass_index
            positions, key = indices[in_pass], derive_key(self._seed, "mix", source_id, pass_index)
            indices[in_pass] = order(positions, key) if order else permute_positions(positions, size, key)
        return indices


def compute_fractions(weights: Sequence[float]) -> list[tuple[int, Fraction]]:
    """Return each source with a weight, and its fraction of the rows that the earlier sources leave."""
    exact = [Fraction(weight) for weight in weights]
    return [
        (source, (weight / sum(exact[source:])).limit_denominator(2**30))
        for source, weight in enumerate(exact)
        if weight
    ]


def _scale_counts(counts: Array, fraction: Fraction) -> Array:
    """Return `counts * fraction`, rounded, without overflow."""
    quotient, remainder = np.divmod(counts, fraction.denominator)
    scaled: Array = (
        quotient * fraction.numerator
        + (remainder * fraction.numerator + fraction.denominator // 2) // fraction.denominator
    )
    return scaled

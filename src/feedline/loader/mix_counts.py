"""Count the samples and tokens that each source of a mix has given, on all ranks together.

Every rank knows the whole plan, so counting needs no communication. It runs when the counts are requested.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import bind_dataset
from feedline.loader.index_planner import IndexPlanner
from feedline.loader.position import LoaderPosition
from feedline.loader.seeds import Seeds
from feedline.sampling.ranges import split_range
from feedline.sampling.schedule import ShardSpec
from feedline.sources.mixed import find_root_mix
from feedline.tree.dtype_names import Array


@dataclasses.dataclass(frozen=True)
class SourceCounts:
    samples: list[int]
    # None where the tokens are not known.
    tokens: list[float | None]

    def __add__(self, other: "SourceCounts") -> "SourceCounts":
        token_pairs = zip(self.tokens, other.tokens)
        return SourceCounts(
            [first + second for first, second in zip(self.samples, other.samples)],
            [None if first is None or second is None else first + second for first, second in token_pairs],
        )


class EpochSpan(NamedTuple):
    """The positions from `start` to `stop` in the plan that `config`, `position` and `seeds` select."""

    config: LoaderConfig
    position: LoaderPosition
    seeds: Seeds
    start: int
    stop: int

    @property
    def mix_epoch(self) -> int:
        return next(iter(self.position.target_epochs[1:]), None) or 0

    def iter_index_blocks(self, planner: IndexPlanner) -> Iterator[Array]:
        """Yield the indices of the samples at these positions, in any order."""
        first_position = self.position.first_position
        if self.start >= self.stop or (self.start, self.stop) == (first_position, len(self.config.dataset)):
            return split_range(self.start, self.stop)
        plan = planner.create_plan(self.config, self.position, self.seeds, first_position, ShardSpec(), None)
        return plan.iterate_indices(self.start, self.stop)


def count_span(span: EpochSpan, planner: IndexPlanner) -> SourceCounts:
    config = span.config
    mix = find_root_mix(bind_dataset(config.dataset, span.position.target_epochs, propagate_epoch=False)[0])
    assert mix is not None
    source_count, has_budget = len(mix.weights), config.max_tokens is not None
    counters = [None if has_budget else mix.create_token_counter(source) for source in range(source_count)]
    counts = SourceCounts([0] * source_count, [0 if has_budget or counter else None for counter in counters])
    for indices in span.iter_index_blocks(planner):
        if has_budget:
            lengths = planner.budgets.get_budget(config, span.position).read_lengths(
                indices - span.position.first_position
            )
        for source, positions, source_indices in mix.interleaving.locate_rows(span.mix_epoch, indices):
            counts.samples[source] += len(positions)
            if has_budget:
                counts.tokens[source] += lengths[positions].sum().item()
            elif counter := counters[source]:
                counts.tokens[source] += counter(source_indices).sum().item()
    return counts

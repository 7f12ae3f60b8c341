"""Follow a loader's position in each source of its mix, and continue from there when the mix changes."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from feedline.loader.config import LoaderConfig
from feedline.loader.index_planner import IndexPlanner
from feedline.loader.mix_counts import EpochSpan, SourceCounts, count_span
from feedline.loader.mix_state import MixState, get_source_identities
from feedline.loader.position import PLAN_VERSION, LoaderPosition, Progress
from feedline.loader.seeds import Seeds
from feedline.sampling.mixing import MixOrigin
from feedline.sampling.remaining_draws import RemainingDraws
from feedline.sampling.schedule import ShardSpec
from feedline.sources.mixed import MixedSource, find_root_mix, replace_root_mix

_MAX_UNCOUNTED_SPANS = 1024


@dataclasses.dataclass(eq=False)
class _CountedIteration:
    progress: Progress
    # The positions that `counts` does not include yet begin at `span.start`.
    span: EpochSpan
    counts: SourceCounts | None = None

    def take_span(self) -> EpochSpan:
        """Return the positions that were delivered since the last call."""
        progress, schedule = self.progress, self.progress.schedule
        assert schedule is not None
        stop = schedule.get_step_start(schedule.step_count if progress.is_complete else progress.get_resume_step())
        span, self.span = self.span._replace(stop=stop), self.span._replace(start=stop)
        return span

    @property
    def is_peek(self) -> bool:
        return self.progress.delivered_count <= 1 and not self.progress.is_complete


class RestoredMix(NamedTuple):
    config: LoaderConfig
    position: LoaderPosition
    counts: SourceCounts
    epoch_offset: int


class MixTracker:
    """`planner` is None if the loader has a sampler, whose earlier indices cannot be computed again."""

    def __init__(self, config: LoaderConfig, planner: IndexPlanner | None) -> None:
        self._planner = planner
        source_count = len(_get_mix(config).weights)
        self._counts = SourceCounts([0] * source_count, [0] * source_count)
        self._iterations: list[_CountedIteration] = []
        self._uncounted_spans: list[EpochSpan] = []
        self._epoch_offset = 0

    def record_iteration(self, config: LoaderConfig, progress: Progress) -> None:
        span = EpochSpan(config, progress.get_plan_position(), progress.seeds, 0, 0)
        self._epoch_offset = span.mix_epoch - span.position.epoch
        if self._planner is None or progress.schedule is None:
            return
        for iteration in [each for each in self._iterations if each.progress.is_closed]:
            self._iterations.remove(iteration)
            if not iteration.is_peek:
                self._counts += iteration.counts or self._create_zero_counts()
                self._uncounted_spans.append(iteration.take_span())
        # Lengths that required reading every sample are counted while their budget is still cached.
        is_urgent = config.max_tokens is not None and not _get_mix(config).has_known_fields
        if is_urgent or len(self._uncounted_spans) > _MAX_UNCOUNTED_SPANS:
            self._count_spans()
        start = progress.schedule.get_step_start(progress.step)
        self._iterations.append(_CountedIteration(progress, span._replace(start=start)))

    def _create_zero_counts(self) -> SourceCounts:
        return SourceCounts([0] * len(self._counts.samples), [0] * len(self._counts.samples))

    def _count_spans(self) -> None:
        while self._planner is not None and self._uncounted_spans:
            self._counts += count_span(self._uncounted_spans[-1], self._planner)
            self._uncounted_spans.pop()

    def _get_counts(self, config: LoaderConfig, current: Progress | None) -> SourceCounts:
        if self._planner is None:
            return self._counts
        self._count_spans()
        # The empty span tells which sources have no tokens.
        counts = self._counts + count_span(EpochSpan(config, LoaderPosition(), Seeds(), 0, 0), self._planner)
        for iteration in self._iterations:
            if iteration.progress is current or not iteration.is_peek:
                new_counts = count_span(iteration.take_span(), self._planner)
                iteration.counts = new_counts + (iteration.counts or self._create_zero_counts())
                counts += iteration.counts
        return counts

    def get_stats(self, config: LoaderConfig, current: Progress | None) -> dict[str, Any]:
        if self._planner is None:
            return {}
        counts, sizes = self._get_counts(config, current), _get_mix(config).interleaving.sizes
        sources = [
            {"samples": samples, "tokens": tokens, "passes": samples / max(size, 1)}
            for samples, tokens, size in zip(counts.samples, counts.tokens, sizes)
        ]
        return {"sources": sources}

    def capture_state(self, config: LoaderConfig, current: Progress | None) -> MixState:
        mix, counts = _get_mix(config), self._get_counts(config, current)
        identities = get_source_identities(mix)
        return MixState(
            identities, mix.weights, len(mix), self._epoch_offset, mix.origin, counts.samples, counts.tokens
        )

    def prepare_restore(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> RestoredMix:
        """Return what the loader continues with from a checkpoint at `position`. This changes nothing."""
        mix, state, position = _get_mix(config), position.mix_state, dataclasses.replace(position, mix_state=None)
        if state is None:  # a version before 3
            config = _replace_origin(config, None)
            return RestoredMix(config, position, self._estimate_counts(config, position, seeds), 0)
        counts = SourceCounts(state.sample_counts, state.token_counts)
        if not state.is_changed(mix):
            return RestoredMix(_replace_origin(config, state.origin), position, counts, state.epoch_offset)
        saved_mix, sources = state.restore_mix(mix), state.match_sources(mix)
        saved_config = dataclasses.replace(config, dataset=replace_root_mix(config.dataset, saved_mix))
        epoch, spans, blocks = position.epoch + state.epoch_offset, [], []
        if position.is_mid_epoch:
            if self._planner is None:
                raise ValueError(
                    "a loader with a sampler can change the weights or sources of its mix only between epochs; "
                    "pass shuffle=True and shard=True in place of the sampler"
                )
            self._planner.validate_position(saved_config, position, seeds)
            spans = self._find_delivered_spans(saved_config, position, seeds)
            epoch, blocks = spans[0].mix_epoch, [span.iter_index_blocks(self._planner) for span in spans]
            counts = sum((count_span(span, self._planner) for span in spans[1:]), counts)
        remaining_draws = saved_mix.interleaving.find_remaining_draws(epoch, itertools.chain(*blocks))
        index = position.first_position + sum(span.stop - span.start for span in spans)

        def insert_added(values: Any, defaults: Any) -> list[Any]:
            by_source = dict(zip(sources, values))
            return [by_source[source] if source in by_source else next(defaults) for source in range(len(mix.weights))]

        source_ids = insert_added(saved_mix.interleaving.origin.source_ids, itertools.count(len(sources)))
        remaining_draws = insert_added(remaining_draws, itertools.repeat(RemainingDraws()))
        config = _replace_origin(config, MixOrigin(epoch, index, tuple(source_ids), tuple(remaining_draws)))
        counts = SourceCounts(*(insert_added(each, itertools.repeat(0)) for each in (counts.samples, counts.tokens)))
        position = dataclasses.replace(
            position,
            schedule_start=index,
            step=0,
            later_steps=(),
            sample_position=index,
            first_position=index,
            block_plan=None,
            plan_version=PLAN_VERSION,
            has_budget_windows=True,
        )
        return RestoredMix(config, position, counts, state.epoch_offset)

    def _find_delivered_spans(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> list[EpochSpan]:
        """Return the prefix of the epoch that was delivered, and then each batch that was delivered out of order."""
        assert self._planner is not None
        world_size, batch_size, remainder = position.layout
        shard = ShardSpec(0, world_size, remainder)
        schedule = self._planner.create_plan(
            config, position, seeds, position.schedule_start, shard, batch_size
        ).schedule
        ranges = [(schedule.get_step_start(step), schedule.get_step_start(step + 1)) for step in position.later_steps]
        ranges.insert(0, (position.first_position, position.sample_position))
        return [EpochSpan(config, position, seeds, start, stop) for start, stop in ranges]

    def _estimate_counts(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> SourceCounts:
        """Return the counts of a state without any, assuming that its earlier epochs were complete."""
        span = EpochSpan(config, position, seeds, 0, position.sample_position)
        samples = _get_mix(config).interleaving.count_turns(position.epoch)
        counts = SourceCounts(samples, [None if count else 0 for count in samples])
        if self._planner is None or not position.is_mid_epoch:
            return counts
        self._planner.validate_position(config, position, seeds)
        return counts + count_span(span, self._planner)

    def restore_counts(self, restored: RestoredMix) -> None:
        self._counts, self._epoch_offset = restored.counts, restored.epoch_offset
        self._iterations, self._uncounted_spans = [], []


def _get_mix(config: LoaderConfig) -> MixedSource:
    mix = find_root_mix(config.dataset)
    assert mix is not None
    return mix


def _replace_origin(config: LoaderConfig, origin: MixOrigin | None) -> LoaderConfig:
    """The user's mix is not modified, because other loaders may read it."""
    if (mix := _get_mix(config)).origin is origin:
        return config
    return dataclasses.replace(config, dataset=replace_root_mix(config.dataset, mix.with_options(mix.weights, origin)))

"""One epoch of an iterable dataset."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from feedline.execution.failure import Failure
from feedline.loader.config import LoaderConfig
from feedline.loader.executors import get_worker_count
from feedline.loader.fetcher import LoadedBatch
from feedline.loader.implicit_state import capture_generators
from feedline.loader.iterable_state import IterableState, capture_idle_state, drop_cursor
from feedline.loader.planner import Iteration, require_same_layout
from feedline.loader.position import PLAN_VERSION, LoaderPosition
from feedline.loader.rank_group import RankGroup
from feedline.loader.seeds import Seeds
from feedline.loader.stream_reader import StreamOptions, StreamTask
from feedline.loader.stream_results import StreamBatch, StreamCollector
from feedline.loader.stream_state import StreamCursor, StreamPosition
from feedline.loader.stream_sync import SHARDING_HINT, StreamSynchronizer
from feedline.sampling.schedule import ShardSpec
from feedline.sampling.shuffle import derive_key
from feedline.sources.sample_digest import compute_sample_digest


class StreamPlanner:
    def __init__(self) -> None:
        # The dataset's length, once `len(loader)` has reported it.
        self.reported_length: int | None = None
        # The states of persistent workers' copies, if their last epoch ran to its end.
        self._worker_states: list[IterableState | None] = []
        self._was_shared = self._is_split_verified = False

    def capture_source_state(self, config: LoaderConfig, epoch: int, includes_cursor: bool) -> StreamPosition:
        if not config.uses_processes:
            state = capture_idle_state(config.dataset)
            states = [state if includes_cursor else drop_cursor(state)]
        else:
            states = self._worker_states or [None] * config.num_workers
        cursors = tuple(StreamCursor(state=state) for state in states)
        return StreamPosition(cursors, is_shared=self._was_shared, rank=config.get_shard_spec().rank)

    def validate_position(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> None:
        require_same_layout(config, position, "an iterable dataset")
        stream: StreamPosition | None = position.source_state
        shard = config.get_shard_spec()
        if stream is None or (shard.world_size == 1 and position.step > sum(c.group_count for c in stream.cursors)):
            raise ValueError(f"state_dict is invalid: step={position.step} is beyond its record of the stream")
        if (state_count := len(stream.cursors)) != get_worker_count(config):
            raise ValueError(
                f"state_dict has {state_count} worker state(s), but num_workers={config.num_workers} with "
                f'worker_type={config.worker_type!r}; set num_workers={state_count} and worker_type="process"'
            )
        if not stream.is_shared and stream.rank != shard.rank:
            raise ValueError(
                f"state_dict is of rank {stream.rank}'s own stream, but this is rank {shard.rank}; "
                "each rank must load the state that it saved"
            )

    def start_iteration(self, iteration: Iteration) -> Iterator[LoadedBatch]:
        config, progress = iteration.config, iteration.progress
        origin, shard = progress.start.position, config.get_shard_spec()
        group = RankGroup(config.shard) if shard.world_size > 1 else None
        collector = StreamCollector(iteration)
        position = origin.source_state if origin.is_mid_epoch else _get_initial_position(iteration, collector)
        cursors = position.cursors if progress.start.loads_states else (StreamCursor(),) * collector.worker_count
        if group is not None and not origin.is_mid_epoch:
            position = position._replace(is_shared=self._detect_shared_stream(iteration, collector, group, cursors))
            cursors = ()  # the probe has opened them
        position = position._replace(rank=0 if position.is_shared else shard.rank)
        options = _create_options(iteration, collector, position.is_shared)
        if config.persistent_workers and origin.plan_version > 1 and any(cursor.has_ended for cursor in cursors):
            # A copy that has ended is not read again in this epoch, but its state matters in the next.
            collector.run_tasks(StreamTask("load_if_ended", *pair) for pair in zip(options, cursors))
        batches = collector.start_reading(position, options, cursors)
        if not iteration.is_nested:
            self._worker_states, self._was_shared = [], position.is_shared
        if group is None or shard.remainder == "uneven":
            steps = self._iterate_independently(batches, is_only_rank=group is None)
        else:
            repeats_samples = shard.remainder == "repeat"
            synchronizer = StreamSynchronizer(group, collector, batches, position, options[0], repeats_samples)
            steps = synchronizer.iterate_batches()
        return self._number_steps(steps, iteration, collector)

    def _number_steps(
        self, steps: Iterator[tuple[Any, StreamPosition, bool]], iteration: Iteration, collector: StreamCollector
    ) -> Iterator[LoadedBatch]:
        def save_worker_states() -> None:
            cursors = collector.last_cursors.values()
            if iteration.config.persistent_workers and not iteration.is_nested and all(c.has_ended for c in cursors):
                self._worker_states = [cursor.state and cursor.state._replace(iterator=None) for cursor in cursors]

        step_numbers = itertools.count(iteration.progress.step)
        for batch, position, is_last in steps:
            step = next(step_numbers)
            if is_last:
                iteration.progress.step_count = step + 1
                save_worker_states()
            yield batch, step, position, 0.0
            del batch
        save_worker_states()

    def _iterate_independently(
        self, batches: Iterator[StreamBatch], is_only_rank: bool
    ) -> Iterator[tuple[Any, StreamPosition, bool]]:
        sample_count = 0
        for batch, position, batch_sample_count, _ in batches:
            sample_count += batch_sample_count
            if is_only_rank and self.reported_length is not None and sample_count > self.reported_length:
                warnings.warn(
                    f"Length of IterableDataset was reported to be {self.reported_length} (by len(loader)), but more "
                    "samples have been fetched. With worker processes, each copy of the dataset must yield only its "
                    "own part; see torch.utils.data.get_worker_info()",
                    stacklevel=2,
                )
            yield batch, position, is_only_rank and all(cursor.has_ended for cursor in position.cursors)
            del batch

    def _detect_shared_stream(
        self, iteration: Iteration, collector: StreamCollector, group: RankGroup, cursors: tuple[StreamCursor, ...]
    ) -> bool:
        """Open the stream, and return whether all ranks read the same one."""
        config = iteration.config
        # A DataPipe allows only one iterator, and the loader itself seeds and shards it.
        verifies_split = config.stream_sharding == "auto" and not self._is_split_verified
        verifies_split &= not isinstance(config.dataset, IterDataPipe)
        options = [
            each._replace(may_probe_again=verifies_split) for each in _create_options(iteration, collector, True)
        ]
        generator_digest = compute_sample_digest(capture_generators(config.dataset)) if verifies_split else 0

        def run_probes(tasks: list[StreamTask]) -> list[tuple[int, ...]]:
            digest, failure = 0, None
            try:
                digest = derive_key(*(result.digest for result in collector.run_tasks(tasks))) >> 1
            except Exception as error:
                failure = Failure(error)
            return group.gather_integers(
                [digest, len(tasks), iteration.progress.start.position.epoch, generator_digest], failure
            )

        probes = [StreamTask("probe", *pair) for pair in zip(options, cursors)]
        digests, worker_counts, epochs, generator_digests = run_probes(probes)
        if len(set(worker_counts)) > 1:
            raise ValueError(f"ranks that shard an iterable dataset need the same num_workers, found {worker_counts}")
        if len(set(epochs)) > 1:
            raise RuntimeError(f"the ranks are in the different epochs {epochs}; call set_epoch alike on all ranks")
        if config.stream_sharding != "auto":
            return config.stream_sharding == "loader"
        if len(set(digests)) == 1:
            return True
        if verifies_split:  # streams also differ if they draw from a generator of their own
            is_repeatable = run_probes([StreamTask("probe_again", each) for each in options])[0] == digests
            if not is_repeatable or len(set(generator_digests)) > 1:
                raise ValueError(
                    f"cannot tell whether {type(config.dataset).__qualname__} splits itself by rank, because it draws "
                    f"from a generator that is not seeded alike on all ranks; {SHARDING_HINT}"
                )
            self._is_split_verified = True
        return False


def _get_initial_position(iteration: Iteration, collector: StreamCollector) -> StreamPosition:
    start, rank = iteration.progress.start, iteration.config.get_shard_spec().rank
    saved: StreamPosition | None = start.position.source_state
    # Between epochs, the ranks and workers may change. The states of the old ones then do not apply.
    applies = saved and len(saved.cursors) == collector.worker_count and (saved.is_shared or saved.rank == rank)
    if saved and applies:
        return StreamPosition(saved.cursors)
    return StreamPosition((StreamCursor(),) * collector.worker_count)


def _create_options(iteration: Iteration, collector: StreamCollector, is_shared: bool) -> list[StreamOptions]:
    config, origin, key = iteration.config, iteration.progress.start.position, collector.context.draw_key
    shard, is_current = config.get_shard_spec(), origin.plan_version == PLAN_VERSION
    has_peers = shard.world_size > 1
    balances = shard.remainder == "balance" or (shard.remainder == "repeat" and not is_shared)
    return [
        StreamOptions(
            config.batch_size or 1,
            shard if is_shared else ShardSpec(remainder="drop" if shard.remainder == "drop" else "uneven"),
            derive_key(key, worker_id, 0 if is_shared else shard.rank),
            derive_key(key, worker_id, 0) if has_peers else None,
            returns_tail=has_peers and balances and is_current,
            computes_checksum=has_peers and not is_shared and config.stream_sharding == "auto" and is_current,
        )
        for worker_id in range(collector.worker_count)
    ]

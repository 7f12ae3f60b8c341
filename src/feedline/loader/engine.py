"""Assemble one iteration from the loader's parts."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from feedline.batch.allocators import DEFAULT_ALLOCATOR
from feedline.execution.base import Executor
from feedline.execution.failure import Failure
from feedline.execution.random_state import RandomScope
from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import EpochPropagator, bind_dataset
from feedline.loader.executors import ExecutorPool
from feedline.loader.fetcher import EpochContext, FetchOptions, LoadedBatch, has_dataset_state
from feedline.loader.index_planner import IndexPlanner, is_epoch_dependent
from feedline.loader.iterable_state import capture_idle_state, is_stateful, load_state
from feedline.loader.mix_tracker import MixTracker
from feedline.loader.planner import Iteration, Planner
from feedline.loader.position import PLAN_VERSION, IterationStart, LoaderPosition, Progress
from feedline.loader.prefetch import transfer_batches
from feedline.loader.rank_registry import RankRegistry
from feedline.loader.sampler_planner import SamplerPlanner
from feedline.loader.seeds import Seeds, SeedSource
from feedline.loader.stats import LoaderStats
from feedline.loader.stream_ownership import acquire_stream
from feedline.loader.stream_planner import StreamPlanner
from feedline.loader.tracker import EpochTracker
from feedline.loader.transfer_plan import plan_transfer
from feedline.loader.worker import LoaderJob, WorkerRequest
from feedline.sampling.shuffle import derive_key
from feedline.sources.mixed import find_root_mix


class RunningIteration(NamedTuple):
    progress: Progress
    batches: Iterator[LoadedBatch]
    cleanup: contextlib.ExitStack


class LoaderEngine:
    def __init__(self, config: LoaderConfig) -> None:
        self.config = config
        is_distributed = config.is_sharded or config.has_distributed_sampler
        self._registry = RankRegistry(config) if is_distributed else None
        self.tracker = EpochTracker(is_distributed)
        self.seed_source = SeedSource(config, self._registry)
        self.propagator = EpochPropagator(config)
        self.executors = ExecutorPool()
        self.stats = LoaderStats()
        self.planner: Planner = (
            StreamPlanner()
            if config.is_stream
            else SamplerPlanner()
            if config.follows_sampler
            else IndexPlanner(self._registry)
        )
        self._mix_tracker: MixTracker | None = None
        if find_root_mix(config.dataset) is not None:
            is_planned = isinstance(self.planner, IndexPlanner) and config.user_sampler is None
            self._mix_tracker = MixTracker(config, cast(IndexPlanner, self.planner) if is_planned else None)
        # The collator for which the reader was last inspected, and the result.
        self._reader_check: tuple[Any, tuple[bool, bool]] = None, (False, False)

    def get_next_start(self) -> IterationStart:
        """Return where the next iteration starts, given the epochs that the user has set on the targets."""
        start = self.tracker.get_next_start()
        position, propagator = start.position, self.propagator
        unclosed_epochs = position.unclosed_target_epochs if propagator.was_called_since_restore() else None
        if unclosed_epochs is not None and propagator.agrees_with_user(unclosed_epochs, position.epoch - 1):
            return dataclasses.replace(start, requested_epoch=position.epoch - 1)
        if position.is_mid_epoch and not propagator.agrees_with_user(position.target_epochs, position.epoch):
            start = IterationStart(position := LoaderPosition(position.epoch))  # it was a position in another order
        sampler_epoch = propagator.get_user_epochs()[0]
        # After a restart, the sampler's epoch may be all that tells where the job is.
        if not position.is_mid_epoch and sampler_epoch is not None and sampler_epoch > position.epoch:
            return IterationStart(LoaderPosition(sampler_epoch), requested_epoch=sampler_epoch)
        return start

    def close(self) -> None:
        self.executors.close()
        if isinstance(self.planner, IndexPlanner):
            self.planner.read_ahead.close()

    def get_stats(self) -> dict[str, Any]:
        mix_stats = self._mix_tracker.get_stats(self.config, self.tracker.current) if self._mix_tracker else {}
        return self.stats.to_dict() | mix_stats

    def get_checkpoint(self) -> tuple[LoaderPosition, Seeds]:
        self.tracker.record_checkpoint()
        position, current = self.tracker.get_position(), self.tracker.current
        if self._mix_tracker is not None:
            position = dataclasses.replace(position, mix_state=self._mix_tracker.capture_state(self.config, current))
        if current is not None and current.seeds is not None and position.is_mid_epoch:
            return position, current.seeds
        return self._capture_states(position), self.select_seeds(IterationStart(position), begins_epoch=False)

    def restore_checkpoint(self, position: LoaderPosition, seeds: Seeds) -> None:
        restored_mix = self._mix_tracker and self._mix_tracker.prepare_restore(self.config, position, seeds)
        config, position = (restored_mix.config, restored_mix.position) if restored_mix else (self.config, position)
        if position.is_mid_epoch:
            self.planner.validate_position(config, position, seeds)
        if self._mix_tracker and restored_mix:
            self.config, self.propagator.restored_mix = config, find_root_mix(config.dataset)
            self._mix_tracker.restore_counts(restored_mix)
        self.seed_source.restore_seeds(self.config, seeds)
        self.tracker.restore_position(position)
        self.propagator.restore_user_epochs(position.target_epochs if position.is_mid_epoch else ())

    def select_seeds(self, start: IterationStart, begins_epoch: bool = True) -> Seeds:
        config = self.config
        has_random_order = (config.shuffle or config.user_sampler is not None) and not config.is_sharded
        if not has_random_order and not self._runs_user_code():  # the caller's generator is then left alone
            return self.seed_source.seeds
        return self.seed_source.select_seeds(
            config,
            start.position.epoch,
            begins_epoch=begins_epoch and not start.position.is_mid_epoch,
            is_requested=start.requested_epoch is not None,
        )

    def _create_fetch_options(self, has_device: bool = False) -> FetchOptions:
        config = self.config
        return FetchOptions(
            config.collator,
            config.is_batched,
            config.index_key,
            skips_errors=config.on_error == "skip",
            is_sharded=config.is_sharded,
            validates_indices=config.user_sampler is not None,
            propagate_epoch=config.propagate_epoch,
            has_device=has_device,
        )

    def _runs_user_code(self) -> bool:
        return self._inspect_reader()[0] or self.config.worker_init_fn is not None

    def _inspect_reader(self) -> tuple[bool, bool]:
        """Return whether fetching needs a seed, and whether the dataset is read a batch at a time."""
        config = self.config
        if self._reader_check[0] is not config.collator:
            options = self._create_fetch_options()
            reader = options.create_reader(config.dataset, DEFAULT_ALLOCATOR)
            self._reader_check = config.collator, (options.runs_user_code(config.dataset, reader), reader is not None)
        return self._reader_check[1]

    def _capture_states(self, position: LoaderPosition) -> LoaderPosition:
        """Add the present states of the sampler and the dataset to a position between epochs."""
        config = self.config
        if position.is_mid_epoch:
            return position
        if position.source_state is None:
            source_state = self.planner.capture_source_state(
                config, position.epoch, not self.tracker.has_abandoned_pass
            )
            position = position if source_state is None else dataclasses.replace(position, source_state=source_state)
        if position.dataset_states or config.is_stream or not has_dataset_state(config.dataset):
            return position
        if not config.uses_processes:
            state = capture_idle_state(config.dataset)
            return dataclasses.replace(position, dataset_states=(state.iterable,) if state else ())
        current = self.tracker.current
        is_kept = config.persistent_workers and current is not None
        return dataclasses.replace(
            position, dataset_states=tuple(current.dataset_states) if current and is_kept else ()
        )

    def start_iteration(self, start: IterationStart) -> RunningIteration:
        config, previous = self.config, self.tracker.current
        # After a peek that is still referenced, the iteration begins again from the same states.
        is_nested = previous is not None and previous.is_running and not start.loads_states
        is_monitored = self._is_monitored() and not is_nested
        if (
            is_monitored
            and previous
            and not previous.is_complete
            and start.position.epoch > previous.start.position.epoch
        ):
            assert self._registry is not None
            self._registry.report_abandoned(previous)
        transfer_plan = plan_transfer(config, lambda: self._inspect_reader()[1])
        if not is_nested:
            start = dataclasses.replace(start, position=self._capture_states(start.position))
        progress = self.tracker.begin_iteration(start)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.tracker.end_iteration, progress)
            progress.layout, progress.target_epochs = config.get_layout(), self.propagator.resolve_epochs(start)
            progress.seeds = self.select_seeds(start)
            dataset = self._prepare_dataset(progress, is_nested, cleanup)
            iteration = Iteration(
                config,
                progress,
                progress.seeds,
                self.stats,
                is_nested,
                lambda: self._acquire_executor(dataset, progress, transfer_plan.has_device, cleanup),
                cleanup,
            )
            batches = self.planner.start_iteration(iteration)
            if self._mix_tracker is not None:
                self._mix_tracker.record_iteration(config, progress)
            batches = transfer_batches(batches, transfer_plan, self.executors.get_pinnable_pool(), self.stats, cleanup)
            if is_monitored:
                assert self._registry is not None
                batches = self._registry.monitor_epoch(progress, batches)
            return RunningIteration(progress, batches, cleanup.pop_all())

    def _is_monitored(self) -> bool:
        """Whether ranks could overlap because the loader moves them to different epochs."""
        config = self.config
        if self._registry is None or config.is_stream or not self._registry.is_connected:
            return False
        is_loader_driven = config.is_sharded or (
            config.propagate_epoch and self.propagator.get_user_epochs()[0] is None
        )
        return is_loader_driven and is_epoch_dependent(config)

    def _prepare_dataset(self, progress: Progress, is_nested: bool, cleanup: contextlib.ExitStack) -> Any:
        """Put the caller's dataset at the iteration's epoch and state. Return the object that workers will read."""
        config, start = self.config, progress.start
        dataset = config.dataset
        if config.is_stream:
            dataset = acquire_stream(config, progress, is_nested, cleanup)
        if has_dataset_state(dataset) and not config.is_stream:
            states = start.position.dataset_states or (None,)
            copy_count = config.num_workers if config.uses_processes else 1
            progress.dataset_states = [states[index % len(states)] for index in range(copy_count)]
        if start.loads_states and config.uses_processes and is_stateful(dataset):
            self.executors.close_idle_executor()
        binding = bind_dataset(dataset, progress.target_epochs, config.propagate_epoch)[1]
        binding.begin_pass()
        if start.loads_states and start.position.dataset_states and not config.uses_processes:
            with RandomScope().select_seed(0):  # the state may hold a global generator's, which is the caller's here
                load_state(dataset, start.position.dataset_states[0])
            binding.force_epochs()
        return dataset

    def _acquire_executor(
        self, dataset: Any, progress: Progress, has_device: bool, cleanup: contextlib.ExitStack
    ) -> tuple[Executor, EpochContext]:
        config, start, draws = self.config, progress.start, progress.seeds.draws
        is_current = start.position.plan_version == PLAN_VERSION
        # A DistributedSampler gives every rank the same positions.
        sampler_rank = getattr(config.index_sampler, "rank", 0) if config.follows_sampler else 0
        sampler_rank = int(sampler_rank) if hasattr(sampler_rank, "__index__") else 0
        draw_key = draws.derive_key("draws", start.position.epoch, sampler_rank) if draws else 0
        base_seed = 0
        if config.uses_processes:
            # Persistent workers must have the same seeds in whichever epoch they start.
            is_constant = config.persistent_workers and is_current and draws
            worker_key = derive_key(draws.seed, "draws", 0, sampler_rank) if is_constant else draw_key
            base_seed = derive_key(worker_key, "workers", config.get_shard_spec().rank) >> 2
        worker_init_fn = config.worker_init_fn if config.num_workers else None
        dataset_states = tuple(progress.dataset_states) if start.loads_states else ()
        options = self._create_fetch_options(has_device)
        job = LoaderJob(dataset, options, worker_init_fn, base_seed, progress.target_epochs, dataset_states)
        executor = self.executors.acquire_executor(config, job, cleanup)
        context = EpochContext(draw_key, progress.target_epochs)
        if worker_init_fn is not None and config.uses_processes and is_current:
            # Worker 0's seeds stand for all, so that draws do not depend on the number of workers.
            results = executor.submit_task(WorkerRequest(context, None), 0).result()
            context = context._replace(seed_salt=0 if isinstance(results, Failure) else next(iter(results)))
        return executor, context

"""Plan a whole epoch of a map-style dataset: in order, shuffled, by token budget, or from a sharded sampler."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import SequentialSampler

from feedline.execution.random_state import RandomScope
from feedline.loader.block_planner import BlockPlanner
from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import bind_sampler
from feedline.loader.fetcher import LoadedBatch
from feedline.loader.implicit_state import copy_source
from feedline.loader.planner import Iteration, load_blocks, require_same_layout
from feedline.loader.position import LoaderPosition, Progress
from feedline.loader.rank_registry import RankRegistry
from feedline.loader.read_ahead import ReadAhead, find_windows
from feedline.loader.sampler_state import (
    SamplerCursor,
    capture_origin,
    create_replay_error,
    restore_origin,
    unwrap_batch_sampler,
)
from feedline.loader.seeds import Seeds
from feedline.sampling.block_budget import BlockBudget
from feedline.sampling.blocks import Blocks, Release
from feedline.sampling.plan import IndexBlock, Plan, ReadWindow
from feedline.sampling.schedule import FixedSizeSchedule, Schedule, ShardSpec, VariableSizeSchedule
from feedline.sampling.shuffle import permute_positions
from feedline.sources.base import EpochView
from feedline.sources.fingerprints import compute_digest
from feedline.sources.indices import collect_integer_indices
from feedline.sources.wrappers import find_epoch_targets
from feedline.tree.dtype_names import Array

_MAX_NEXT_EPOCH_FRACTION = 1 / 16


class _SamplerOrder(NamedTuple):
    # The loader's epoch and the sampler's.
    epochs: tuple[int, int | None]
    indices: Array
    batch_offsets: Array | None
    cursor: SamplerCursor


class IndexPlanner:
    def __init__(self, registry: RankRegistry | None) -> None:
        self._registry = registry
        self._sampler_order: _SamplerOrder | None = None
        self._block_planner, self.read_ahead = BlockPlanner(), ReadAhead()
        self.budgets, self.resolve_position = self._block_planner.budgets, self._block_planner.resolve_position

    def capture_source_state(self, config: LoaderConfig, epoch: int, includes_cursor: bool) -> SamplerCursor | None:
        # A sampler is drawn to its end at once, so no pass over it is ever abandoned.
        if config.user_sampler is None:
            return None
        order = self._sampler_order
        is_drawn = order is not None and order.epochs[0] == epoch
        return SamplerCursor(order.cursor.origin if order and is_drawn else capture_origin(config.user_sampler))

    def validate_position(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> None:
        if position.later_steps:
            require_same_layout(config, position, "batches that were delivered out of order")
        step_count = position.sample_position - position.schedule_start + 1
        if config.user_sampler is None:
            self._block_planner.validate_position(config, position)
            world_size, batch_size, remainder = position.layout
            shard = ShardSpec(0, world_size, remainder)
            schedule = self.create_plan(config, position, seeds, position.schedule_start, shard, batch_size).schedule
            is_consistent = schedule.get_position_after(position.step) == position.sample_position
            step_count = schedule.step_count if is_consistent else 0
        if max(position.step, *position.later_steps, 0) >= step_count:
            raise ValueError(
                f"state_dict is invalid: step={position.step} and position={position.sample_position} "
                f"are not a point in this loader's epoch {position.epoch}"
            )

    def start_iteration(self, iteration: Iteration) -> Iterator[LoadedBatch]:
        config, progress, seeds = iteration.config, iteration.progress, iteration.seeds
        origin = progress.start.position
        resumed_position = dataclasses.replace(origin, target_epochs=progress.target_epochs)
        progress.block_plan = self.resolve_position(config, resumed_position).block_plan
        position = progress.get_plan_position()
        order = None
        if config.user_sampler is not None:
            order = self._resume_sampler(iteration, position)
            progress.source_state = order.cursor
        start = origin.schedule_start
        if origin.is_mid_epoch and origin.layout != progress.layout:
            start, progress.step = origin.sample_position, 0
        shard = config.get_shard_spec()
        plan = self.create_plan(config, position, seeds, start, shard, config.batch_size, order)
        progress.schedule, progress.step_count = plan.schedule, plan.schedule.step_count
        if shard.world_size > 1 and is_epoch_dependent(config):
            # Repeated peeks show later steps of this epoch, so that no number of them moves one rank to the next.
            progress.max_peek_count = max(plan.schedule.batch_count // shard.world_size - progress.step, 1)
            progress.max_peek_count = 1 if progress.later_steps else progress.max_peek_count
            if self._registry is not None and not iteration.is_nested:
                order_key = seeds.order.derive_key("order", origin.epoch) if seeds.order and config.shuffle else 0
                self._registry.check_order(progress, order.cursor.digest or 0 if order else order_key)
        return load_blocks(iteration, self._announce_blocks(iteration, plan, position))

    def _announce_blocks(self, iteration: Iteration, plan: Plan, position: LoaderPosition) -> Iterator[IndexBlock]:
        """Return the batches that remain. Iterating them keeps the storage ahead of the reads."""
        config, progress = iteration.config, iteration.progress
        index_blocks = _iterate_remaining_blocks(plan, progress)
        if (config.is_mapped and plan.windowed_order is None) or progress.step >= plan.schedule.local_step_count:
            return index_blocks
        blocks, windows = self._find_windows(config, plan, position, progress.step)
        pending_count = config.prefetch_count * config.num_workers
        announce_next = functools.partial(self._announce_next_epoch, config, position, iteration.seeds)
        return self.read_ahead.announce_windows(
            index_blocks, windows, blocks, pending_count, announce_next, iteration.cleanup
        )

    def _find_windows(
        self, config: LoaderConfig, plan: Plan, position: LoaderPosition, step: int
    ) -> tuple[Blocks, Iterator[ReadWindow]]:
        if plan.windowed_order is not None and (config.shuffle or config.max_tokens is not None):
            return self._block_planner.get_blocks(config, position), plan.iterate_windows(step)
        blocks = self._block_planner.get_blocks(config, dataclasses.replace(position, first_position=0))
        return blocks, find_windows(plan.iterate_blocks(step), blocks)

    def _announce_next_epoch(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> Release | None:
        """There may be no next epoch, so its first window is fetched only if that is little beside a rank's share."""
        shard = config.get_shard_spec()
        if not config.is_remote or config.user_sampler is not None or config.max_tokens is not None:
            return None
        if not all(isinstance(target, EpochView) for target in find_epoch_targets(config.dataset)):
            return None  # planning would call the user's `set_epoch`
        epochs = tuple(None if epoch is None else epoch + 1 for epoch in position.target_epochs)
        position = self.resolve_position(config, LoaderPosition(position.epoch + 1, target_epochs=epochs))
        try:
            plan = self.create_plan(config, position, seeds, 0, shard, config.batch_size)
        except ValueError:  # the next epoch raises it again
            return None
        blocks, windows = self._find_windows(config, plan, position, 0)
        max_bytes = _MAX_NEXT_EPOCH_FRACTION * blocks.byte_counts.sum() / shard.world_size
        window = next(windows, None)
        is_small = window is not None and blocks.byte_counts[window.block_ids].sum() <= max_bytes
        return blocks.announce(window.block_ids) if window is not None and is_small else None

    def create_plan(
        self,
        config: LoaderConfig,
        position: LoaderPosition,
        seeds: Seeds,
        start: int,
        shard: ShardSpec,
        batch_size: int | None,
        sampler_order: _SamplerOrder | None = None,
    ) -> Plan:
        """Plan the epoch of `position` from the sample position `start`."""
        key = seeds.order.derive_key("order", position.epoch) if config.shuffle and seeds.order else None
        first_position = position.first_position
        if position.block_plan is not None:
            return self._block_planner.create_plan(config, position, key, start, shard, batch_size)
        if config.max_tokens is not None:
            budget = self.budgets.get_budget(config, position)
            assert not isinstance(budget, BlockBudget)
            budget_order = budget.plan_epoch(key)
            schedule = VariableSizeSchedule(start, shard, budget_order.batch_offsets, first_position)
            return Plan(schedule, budget_order.get_indices, first_position)
        if config.user_sampler is None:
            size = len(config.dataset)
            return Plan(
                FixedSizeSchedule(start, size, shard, batch_size or 1),
                lambda positions: (
                    positions if key is None else permute_positions(positions, size - first_position, key)
                ),
                first_position,
            )
        _, order, batch_offsets, _ = sampler_order or self._get_sampler_order(config, position, seeds)
        return Plan(
            FixedSizeSchedule(start, len(order), shard, batch_size or 1)
            if batch_offsets is None
            else VariableSizeSchedule(start, shard, batch_offsets),
            lambda positions: order[positions].astype(np.int64, copy=False),
        )

    def create_length_schedule(self, config: LoaderConfig, position: LoaderPosition, shard: ShardSpec) -> Schedule:
        """Return a schedule with as many batches as the epoch of `position`, without drawing its order."""
        if config.max_tokens is not None:
            if position.first_position:
                position = LoaderPosition(position.epoch, target_epochs=position.target_epochs)
            budget = self.budgets.get_budget(config, self.resolve_position(config, position))
            return VariableSizeSchedule(0, shard, budget.get_batch_offsets())
        if config.sampler_yields_batches:  # a batch can be split if it has two samples
            return FixedSizeSchedule(0, 2 * len(config.user_sampler), shard, 2)
        source = config.dataset if config.user_sampler is None else config.user_sampler
        return FixedSizeSchedule(0, len(source), shard, config.batch_size or 1)

    def _get_sampler_order(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> _SamplerOrder:
        """Draw once an epoch: a second draw on one rank would put its sampler out of step with the others."""
        sampler_epoch = position.target_epochs[0]
        order = self._sampler_order
        if order is None or not len(order.indices) or order.epochs != (position.epoch, sampler_epoch or 0):
            order = self._sampler_order = _draw_order(config, config.user_sampler, position, seeds)
        return order

    def _resume_sampler(self, iteration: Iteration, position: LoaderPosition) -> _SamplerOrder:
        config, start = iteration.config, iteration.progress.start
        if iteration.is_nested:
            return _draw_order(config, copy_source(config.user_sampler), position, iteration.seeds)
        cursor: SamplerCursor | None = start.position.source_state
        binding = bind_sampler(config.user_sampler, position.target_epochs, config.propagate_epoch)
        binding.begin_pass()
        if start.loads_states and cursor is not None:
            restore_origin(config.user_sampler, cursor.origin)
            if not start.position.is_mid_epoch:
                binding.force_epochs()  # the state holds the previous epoch
            self._sampler_order = None
        order = self._get_sampler_order(config, position, iteration.seeds)
        if start.loads_states and not len(order.indices):  # the state was the end of a pass, which `__iter__` resets
            order = self._get_sampler_order(config, position, iteration.seeds)
        if start.position.is_mid_epoch and cursor is not None and cursor.digest not in (None, order.cursor.digest):
            raise create_replay_error(config.user_sampler)
        return order


def is_epoch_dependent(config: LoaderConfig) -> bool:
    """Whether ranks in different epochs would have overlapping shards."""
    has_view = any(isinstance(target, EpochView) for target in find_epoch_targets(config.dataset))
    sampler = unwrap_batch_sampler(config.user_sampler)
    is_fixed = sampler is None or type(sampler) in (SequentialSampler, list, tuple, range)
    return config.shuffle or has_view or not (is_fixed or getattr(sampler, "shuffle", None) is False)


def _draw_order(config: LoaderConfig, sampler: Any, position: LoaderPosition, seeds: Seeds) -> _SamplerOrder:
    if not hasattr(sampler, "__len__"):
        raise TypeError("with shard, a sampler needs a length, because its whole epoch is drawn and then divided")
    assert seeds.order is not None
    # All ranks must draw the same order, on whichever thread they iterate.
    scope = RandomScope(any_thread=True).select_seed(seeds.order.derive_key("sampler", position.epoch))
    with bind_sampler(sampler, position.target_epochs, config.propagate_epoch), scope:
        origin, batch_offsets = capture_origin(sampler), None
        if config.sampler_yields_batches:
            batches = [collect_integer_indices(batch, "shard") for batch in sampler]
            indices = np.concatenate([np.empty(0, np.int64), *batches])
            batch_offsets = np.cumsum([0, *filter(None, map(len, batches))])
        else:
            indices = collect_integer_indices(sampler, "shard")
    cursor = SamplerCursor(origin._replace(rank=0), digest=int(compute_digest(indices)[:15], 16))
    return _SamplerOrder((position.epoch, position.target_epochs[0] or 0), indices, batch_offsets, cursor)


def _iterate_remaining_blocks(plan: Plan, progress: Progress) -> Iterator[IndexBlock]:
    step, skipped_steps, parts = progress.step, sorted(progress.later_steps), []
    if progress.start.peek_count > 1:
        skipped_steps = [step + progress.start.peek_count - 1]
        parts.append(plan.iterate_blocks(skipped_steps[0], skipped_steps[0] + 1))
    for skipped_step in skipped_steps:
        parts.append(plan.iterate_blocks(step, skipped_step))
        step = skipped_step + 1
    return itertools.chain(*parts, plan.iterate_blocks(step))

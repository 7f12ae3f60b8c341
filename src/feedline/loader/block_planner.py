"""Decide whether ranks own blocks in an epoch, and plan such an epoch."""

import dataclasses

from feedline.loader.block_shuffle import BlockPlanState, BlockShuffle, create_stage
from feedline.loader.budgets import BudgetCache
from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import bind_dataset
from feedline.loader.position import LoaderPosition
from feedline.sampling.block_budget import BlockBudget, BlockBudgetOrder
from feedline.sampling.block_order import BlockOrder
from feedline.sampling.block_sequence import BlockSequence
from feedline.sampling.blocks import Blocks
from feedline.sampling.plan import Plan
from feedline.sampling.recent_cache import RecentCache
from feedline.sampling.schedule import FixedSizeSchedule, Schedule, ShardSpec, VariableSizeSchedule
from feedline.sources.adapters import as_batch_source


class _BlocksCache:
    def __init__(self) -> None:
        # This cache and that of the orders have room for the running epoch and the next.
        self._entries = RecentCache[tuple[Blocks, str, object]](2)

    def get_blocks(self, config: LoaderConfig, position: LoaderPosition) -> Blocks:
        """Return the blocks of the samples that the plan of `position` orders."""
        return self._get_entry(config, position)[0]

    def get_digest(self, config: LoaderConfig, position: LoaderPosition) -> str:
        return self._get_entry(config, position)[1]

    def _get_entry(self, config: LoaderConfig, position: LoaderPosition) -> tuple[Blocks, str, object]:
        def create_entry() -> tuple[Blocks, str, object]:
            dataset, binding = bind_dataset(config.dataset, position.target_epochs, config.propagate_epoch)
            with binding:
                blocks = as_batch_source(dataset).get_blocks()
            blocks = blocks.drop_samples(position.first_position) if position.first_position else blocks
            return blocks, blocks.compute_digest(), config.dataset  # the reference keeps its id from reuse

        epochs = [epoch or 0 for epoch in position.target_epochs[1:]]
        key = id(config.dataset), len(config.dataset), epochs, position.first_position
        return self._entries.get_or_create(key, create_entry)


class BlockPlanner:
    def __init__(self) -> None:
        self._blocks, self._orders = _BlocksCache(), RecentCache[BlockOrder | BlockBudgetOrder](2)
        self.get_blocks, self.budgets = self._blocks.get_blocks, BudgetCache(self._blocks.get_blocks)

    def resolve_position(self, config: LoaderConfig, position: LoaderPosition) -> LoaderPosition:
        """Return `position` with the `block_plan` by which this loader continues. A begun epoch keeps its order."""
        state, start = position.block_plan, position.sample_position - position.first_position
        if not start and not position.later_steps:
            options = _select_options(config)
            if options is None or len(config.dataset) <= position.first_position:
                return dataclasses.replace(position, block_plan=None)
            state = BlockPlanState(options.window_bytes, self._blocks.get_digest(config, position), ())
        if state is None:
            return position
        stage = create_stage(start, config.get_layout())
        if not state.stages or state.stages[-1][1:] != stage[1:]:
            state = state._replace(stages=(*(each for each in state.stages if each.start < start), stage))
        return dataclasses.replace(position, block_plan=state)

    def validate_position(self, config: LoaderConfig, position: LoaderPosition) -> None:
        if (state := position.block_plan) is None:
            return
        if state.digest != self._blocks.get_digest(config, position):
            raise ValueError(
                f"state_dict is from the middle of epoch {position.epoch}, whose order follows the blocks of the "
                "dataset, but its blocks are now different, as after compact; load a state saved between epochs"
            )
        start, last_stage = position.schedule_start - position.first_position, state.stages[-1]
        stage = create_stage(start if position.layout[0] > 1 else min(last_stage.start, start), position.layout)
        if stage != last_stage or position.schedule_start >= len(config.dataset):
            raise ValueError(f"state_dict is invalid: its last stage is {tuple(last_stage)}, expected {tuple(stage)}")

    def create_plan(
        self,
        config: LoaderConfig,
        position: LoaderPosition,
        key: int | None,
        start: int,
        shard: ShardSpec,
        batch_size: int | None,
    ) -> Plan:
        state, first_position, blocks = position.block_plan, position.first_position, self.get_blocks(config, position)
        assert state is not None

        def create_order() -> BlockOrder | BlockBudgetOrder:
            if config.max_tokens is None:
                return BlockOrder(BlockSequence(blocks, key), state.window_bytes, state.stages)
            budget = self.budgets.get_budget(config, position)
            assert isinstance(budget, BlockBudget)
            return BlockBudgetOrder(budget, key, state.stages)

        order = self._orders.get_or_create((blocks, key, state), create_order)
        schedule: Schedule = (
            FixedSizeSchedule(start, len(config.dataset), shard, batch_size or 1)
            if isinstance(order, BlockOrder)
            else VariableSizeSchedule(start, shard, order.batch_offsets, first_position)
        )
        return Plan(schedule, order.get_indices, first_position, order)


def _select_options(config: LoaderConfig) -> BlockShuffle | None:
    if config.shuffle or config.user_sampler is not None or not config.is_remote or config.keeps_dataset_order:
        return config.block_shuffle_options
    # Without a shuffle, only ranks and budgets would read a remote store out of order.
    return BlockShuffle() if config.get_shard_spec().world_size > 1 or config.max_tokens is not None else None

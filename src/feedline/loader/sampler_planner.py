"""Follow a user's sampler batch by batch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from feedline.execution.random_state import (
    GLOBAL_GENERATOR_NAMES,
    RandomScope,
    find_consumed_states,
    get_global_states,
    is_main_thread,
    set_global_states,
)
from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import bind_sampler
from feedline.loader.fetcher import LoadedBatch
from feedline.loader.implicit_state import copy_source, restore_generators
from feedline.loader.iterable_state import capture_state, drop_cursor, drop_implicit_state, is_stateful, open_iterator
from feedline.loader.planner import Iteration, load_blocks, require_same_layout
from feedline.loader.position import LoaderPosition
from feedline.loader.sampler_state import (
    SamplerCursor,
    SamplerOrigin,
    capture_origin,
    create_replay_error,
    get_sampler_rank,
    restore_origin,
    unwrap_batch_sampler,
)
from feedline.loader.seeds import Seeds
from feedline.sampling.plan import IndexBlock, merge_blocks
from feedline.sources.sample_digest import compute_sample_digest, extend_digest

# These draw from the global generator only for their first index.
_TORCH_RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_DETERMINISTIC_SAMPLERS = data.SequentialSampler, data.DistributedSampler, list, tuple, range
_INTEGER_SAMPLERS = data.RandomSampler, data.WeightedRandomSampler, data.SequentialSampler, data.DistributedSampler
_OPENING_STEP = -1
_END: Any = object()


class SamplerPlanner:
    def capture_source_state(self, config: LoaderConfig, epoch: int, includes_cursor: bool) -> SamplerCursor:
        origin = capture_origin(config.user_sampler)
        return SamplerCursor(origin if includes_cursor else origin._replace(state=drop_cursor(origin.state)))

    def validate_position(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> None:
        require_same_layout(config, position, "a sampler")
        cursor: SamplerCursor = position.source_state or SamplerCursor()
        sampler = unwrap_batch_sampler(config.user_sampler)
        step_count = _count_batches(config, config.user_sampler)
        if step_count is not None and max(position.step, *position.later_steps, 0) > step_count:
            raise ValueError(f"state_dict has step={position.step}, but the sampler yields {step_count} batches")
        is_unverifiable = cursor.state is None and cursor.digest is None
        if is_unverifiable and config.seed is None and type(sampler) not in _DETERMINISTIC_SAMPLERS:
            raise ValueError(
                f"this version 1 state is from the middle of an epoch, and does not record the order that "
                f"{type(sampler).__qualname__} drew; resume from a state saved between epochs"
            )
        rank, origin = get_sampler_rank(sampler), cursor.origin
        is_random = bool(origin.generator_states or origin.global_states or (origin.state and origin.state.implicit))
        if is_random and origin.rank != rank and not config.has_distributed_sampler:
            raise ValueError(
                f"state_dict holds the random order of rank {origin.rank}'s sampler, but this is rank {rank}; "
                "each rank must load the state that it saved"
            )

    def start_iteration(self, iteration: Iteration) -> Iterator[LoadedBatch]:
        cursors: dict[int, SamplerCursor] = {}
        reader = _SamplerReader(iteration)
        # These draws must not move to a thread that prefetches, where they would mix with the training thread's.
        if iteration.progress.start.position.is_mid_epoch or reader.is_torch_random:
            reader.open_sampler()

        def attach_cursor(loaded: LoadedBatch) -> LoadedBatch:
            batch, step, _, report = loaded
            return batch, step, cursors.pop(step), report

        blocks = reader.iterate_blocks(cursors)
        if reader.can_read_ahead and not iteration.config.num_workers:
            blocks = merge_blocks(blocks)
        return map(attach_cursor, load_blocks(iteration, blocks))


def is_predictable_sampler(sampler: Any) -> bool:
    """Whether `sampler` is one of torch's, whose indices do not depend on the training loop."""
    sampler = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return type(sampler) in _INTEGER_SAMPLERS and getattr(sampler, "generator", None) is None


def _count_batches(config: LoaderConfig, sampler: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        size, batch_size = len(sampler), config.batch_size or 1
        return size // batch_size if config.remainder == "drop" else -(-size // batch_size)
    return None


class _SamplerReader:
    """One pass over the sampler."""

    def __init__(self, iteration: Iteration) -> None:
        config, self._progress = iteration.config, iteration.progress
        self._config, self._seeds, self._position = config, iteration.seeds, self._progress.start.position
        self._user_sampler = copy_source(config.user_sampler) if iteration.is_nested else config.user_sampler
        self._sampler = self._user_sampler
        self._batch_size, self._drop_last = config.batch_size, config.remainder == "drop"
        if type(self._sampler) is data.BatchSampler and not config.batch_size:
            self._batch_size, self._drop_last = self._sampler.batch_size, self._sampler.drop_last
            self._sampler = self._sampler.sampler
        self.is_torch_random = type(self._sampler) in _TORCH_RANDOM_SAMPLERS
        is_predictable = is_predictable_sampler(self._sampler)
        self.can_read_ahead = is_predictable and self._batch_size is not None and not self._position.later_steps
        self._scope = RandomScope()
        # Seeds each batch after the first, if the sampler may draw for it.
        self._step_key: int | None = None
        self._iterator: Iterator[Any] | None = None
        self._step, self._digest = 0, 0
        self._indices: Any = _END
        self._origin = SamplerOrigin()

    def _read_indices(self) -> Any:
        assert self._iterator is not None
        if self._batch_size is None:
            indices = next(self._iterator, _END)
            is_lazy = self._config.is_batched and indices is not _END and not hasattr(indices, "__getitem__")
            return list(indices) if is_lazy else indices
        indices = list(itertools.islice(self._iterator, self._batch_size))
        return _END if len(indices) < (self._batch_size if self._drop_last else 1) else indices

    def _advance_sampler(self) -> None:
        self._step += 1
        if self._step_key is None:
            self._indices = self._read_indices()
        else:
            with self._scope.select_seed(self._step_key, self._step):
                self._indices = self._read_indices()

    def open_sampler(self) -> None:
        """Move the sampler to the iteration's start, and read the first indices from there."""
        config, position, start = self._config, self._position, self._progress.start
        cursor: SamplerCursor = position.source_state or SamplerCursor()
        if cursor.origin.rank != get_sampler_rank(self._sampler):  # its generators and lists are that rank's own
            origin = cursor.origin._replace(state=drop_implicit_state(cursor.origin.state), generator_states=None)
            cursor = cursor._replace(origin=origin)
        binding = bind_sampler(self._user_sampler, self._progress.target_epochs, config.propagate_epoch)
        # A state that covers only a cursor is not enough if the order came from the global generators.
        loads_cursor = position.is_mid_epoch and cursor.state is not None and not cursor.origin.draws_globally
        binding.begin_pass()
        if not position.is_mid_epoch and start.loads_states:
            restore_origin(self._user_sampler, cursor.origin)
            binding.force_epochs()  # the state holds the previous epoch
        with binding:
            if not position.is_mid_epoch:
                # As with torch, a sampler draws from the caller's generators. Torch's own do so only while the
                # loader's seed is new, so that a checkpoint determines their later epochs too.
                is_seeded = self.is_torch_random and not self._seeds.is_fresh and is_main_thread()
                is_seeded |= config.seed is not None
                self._origin = capture_origin(self._user_sampler)._replace(global_states=None if is_seeded else {})
            elif loads_cursor:
                if is_stateful(self._sampler):
                    restore_generators(self._sampler, cursor.origin.generator_states)
                else:  # only its iterator has a state
                    restore_origin(self._user_sampler, cursor.origin)
                self._origin, self._step, self._digest = cursor.origin, position.step, cursor.digest or 0
            else:
                restore_origin(self._user_sampler, cursor.origin)
                self._origin = cursor.origin
            self._read_first_indices(cursor.state if loads_cursor else None)
        if not position.is_mid_epoch or loads_cursor or self._replay_steps(cursor):
            return
        if is_stateful(self._sampler):  # its state may be the end of the previous pass, which `__iter__` would reset
            restore_generators(self._sampler, cursor.origin.generator_states)
            self._step = self._digest = 0
            self._read_first_indices(None)
            if self._replay_steps(cursor):
                return
        raise create_replay_error(self._user_sampler)

    def _read_first_indices(self, state: Any) -> None:
        origin, position = self._origin, self._position
        consumed_states: dict[str, Any] = {}
        is_deterministic = type(self._sampler) in _DETERMINISTIC_SAMPLERS
        generator_names = () if is_deterministic else ("torch",) if self.is_torch_random else GLOBAL_GENERATOR_NAMES

        def open_sampler() -> None:
            self._iterator = open_iterator(self._sampler, state)

        def read_indices() -> None:
            self._indices = self._read_indices()

        def run_steps(*functions: Callable[[], None]) -> None:
            earlier_states = get_global_states(generator_names)
            for function in functions:
                function()
            consumed_states.update(find_consumed_states(earlier_states))

        scope = RandomScope(any_thread=True)
        # A version 1 state of an unseeded loader has no record of the caller's generators.
        if origin.global_states is None and (self._config.seed is not None or position.plan_version > 1):
            assert self._seeds.order is not None
            key = self._seeds.order.derive_key("sampler", position.epoch)
            for step, function in ((_OPENING_STEP, open_sampler), (self._step, read_indices)):
                with scope.select_seed(key, step):
                    run_steps(function)
            self._step_key = None if self.is_torch_random or is_deterministic else key
        elif origin.global_states:
            with scope.select_seed(0):
                set_global_states(origin.global_states)
                run_steps(open_sampler, read_indices)
        else:
            run_steps(open_sampler, read_indices)
        if not position.is_mid_epoch:
            global_states = None if origin.global_states is None else consumed_states
            self._origin = origin._replace(global_states=global_states, draws_globally=bool(consumed_states))
            self._progress.source_state = SamplerCursor(self._origin, digest=0)
        if self._origin.global_states and not self.is_torch_random:
            # The training loop draws between batches, so later draws need seeds of their own to be replayed.
            self._step_key = compute_sample_digest(self._origin.global_states)

    def _replay_steps(self, cursor: SamplerCursor) -> bool:
        """Advance to the iteration's start, and return whether the indices were those that `cursor` records."""
        while self._step < self._position.step and self._indices is not _END:
            self._digest = extend_digest(self._digest, self._indices)
            self._advance_sampler()
        rank = get_sampler_rank(self._sampler)
        is_comparable = cursor.digest is not None and cursor.origin.rank == rank
        self._origin = self._origin._replace(rank=rank)
        return self._step == self._position.step and (not is_comparable or self._digest == cursor.digest)

    def iterate_blocks(self, cursors: dict[int, SamplerCursor]) -> Iterator[IndexBlock]:
        """Yield a block for each remaining step, after storing the sampler's cursor after it in `cursors`."""
        if self._iterator is None:
            self.open_sampler()
        sampler, iterator, origin = self._sampler, self._iterator, self._origin
        has_state = is_stateful(sampler) or is_stateful(iterator)
        expected_step_count = _count_batches(self._config, self._user_sampler)
        while (indices := self._indices) is not _END:
            step, self._digest = self._step, extend_digest(self._digest, indices)
            cursor = SamplerCursor(origin, capture_state(sampler, iterator) if has_state else None, self._digest)
            is_last = step + 1 == expected_step_count
            if is_last:  # exhaust it now, so that a checkpoint on the last batch holds its state for the next epoch
                self._advance_sampler()
                self._progress.step_count = step + 1 if self._indices is _END else None
            if step not in self._position.later_steps:
                cursors[step] = cursor
                yield IndexBlock(step, indices, None, [step])
            else:
                self._progress.later_steps[step] = cursor
            if not is_last:
                self._advance_sampler()

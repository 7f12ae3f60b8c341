"""Read batches from one copy of an iterable dataset, and resume it."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import IterDataPipe, graph_settings

from feedline.execution.failure import Failure
from feedline.execution.random_state import RandomScope, find_consumed_states, get_global_states, get_torch_seed
from feedline.loader.epoch_propagation import EpochBinding
from feedline.loader.fetcher import BatchFetcher
from feedline.loader.implicit_state import copy_source
from feedline.loader.iterable_state import (
    IterableState,
    capture_idle_state,
    capture_state,
    has_complete_state,
    is_stateful,
    load_before_iteration,
    open_iterator,
)
from feedline.loader.stats import BatchReport, logger
from feedline.loader.stream_state import StreamCursor
from feedline.sampling.schedule import ShardSpec
from feedline.sampling.shuffle import derive_key
from feedline.sources.sample_digest import compute_sample_digest, extend_digest
from feedline.tree.errors import is_storage_failure

_MAX_CONSECUTIVE_ERRORS = 1000
_PROBE_POSITION = -1


class StreamOptions(NamedTuple):
    batch_size: int
    # This rank's part of each group.
    shard: ShardSpec
    # Seeds the reading of each group.
    read_key: int
    # Seeds the reading of the first samples alike on all ranks, before it is known who splits the stream.
    probe_key: int | None = None
    # Whether the last groups are returned as samples, for the ranks to redistribute.
    returns_tail: bool = False
    computes_checksum: bool = False
    may_probe_again: bool = False


class StreamTask(NamedTuple):
    action: Literal["read", "probe", "probe_again", "collate", "load_if_ended"]
    options: StreamOptions
    # Where to open the stream first, if it is not open yet.
    cursor: StreamCursor | None = None
    # For "collate": the samples, and a number that seeds their batch.
    samples: tuple[list[Any], int] = ([], 0)

    def __str__(self) -> str:
        return "a batch of its stream"


@dataclasses.dataclass(slots=True)
class StreamResult:
    cursor: StreamCursor
    report: BatchReport
    samples: list[Any] = dataclasses.field(default_factory=list)
    # A batch or a `Failure` in a tuple, or an empty tuple. Without a batch, `samples` is the stream's tail.
    batch: tuple[Any, ...] = ()
    sample_count: int = 0
    # A digest that ranks which read one stream must agree on.
    digest: int = 0


class StreamReader:
    def __init__(self, fetcher: BatchFetcher, binding: EpochBinding) -> None:
        self._fetcher, self._binding, self._dataset = fetcher, binding, fetcher.dataset
        self._unopened_copy: Any = None
        self._reset_cursor(StreamCursor())

    def run_task(self, task: StreamTask) -> StreamResult:
        options = task.options
        if task.action == "collate":
            samples, position = task.samples
            with self._select_collate_seed(options, position):
                return self._collate_group(StreamResult(self._cursor, BatchReport(), samples))
        if task.action == "load_if_ended":
            if task.cursor is not None and task.cursor.has_ended and task.cursor.state is not None:
                load_before_iteration(self._dataset, task.cursor.state)
            return StreamResult(self._cursor, BatchReport())
        if task.action == "probe_again":
            return self._probe_again(options)
        if task.action == "probe":
            assert task.cursor is not None
            if task.options.may_probe_again and not has_complete_state(self._dataset):
                with contextlib.suppress(TypeError):  # it refuses to be pickled
                    self._unopened_copy = copy_source(self._dataset)
            self._reset_cursor(task.cursor)
            return self._probe_stream(options)
        if task.cursor is not None:
            self._resume_stream(task.cursor, options)
        if options.returns_tail:
            group = self._read_group_with_lookahead(options)
            if group.cursor.has_ended and not group.batch:
                return group
        else:
            with self._select_read_seed(options):
                group = self._read_group(options)
                if options.shard.world_size == 1:
                    return self._collate_group(group)
        with self._select_collate_seed(options, group.cursor.group_count - 1):
            return self._collate_group(group)

    def _select_read_seed(self, options: StreamOptions, position: int | None = None) -> RandomScope:
        # Ranks that read one stream must draw alike, whatever their `worker_init_fn` seeds.
        salt = self._fetcher.context.seed_salt if options.shard.world_size == 1 else 0
        position = self._cursor.group_count if position is None else position
        return self._fetcher.scope.select_seed(options.read_key, position, salt)

    def _select_opening_seed(self, options: StreamOptions) -> RandomScope:
        if options.probe_key is None:
            return self._select_read_seed(options, 0)
        return self._fetcher.scope.select_seed(options.probe_key, _PROBE_POSITION)

    def _select_collate_seed(self, options: StreamOptions, position: int) -> RandomScope:
        key = derive_key(get_torch_seed(options.read_key, position), options.shard.rank)
        return self._fetcher.scope.select_seed(key, 0, self._fetcher.context.seed_salt)

    def _reset_cursor(self, cursor: StreamCursor) -> None:
        """The stream opens at the next read, because `__iter__` must run under that read's seed."""
        self._cursor, self._has_ended, self._has_state = cursor, False, False
        self._iterator: Iterator[Any] | None = None
        self._probed_samples: list[Any] = []
        self._lookahead: StreamResult | None = None
        self._recent_states = collections.deque([cursor.state], maxlen=2)
        self._sample_count = 0

    def _open_stream(self) -> None:
        dataset, state = self._dataset, self._cursor.state
        self._has_ended = True  # unless it opens
        if not self._cursor.group_count:
            if state is not None:  # a state from between epochs holds the previous epoch
                with RandomScope().select_seed(0):  # and possibly a global generator, which must keep its new seed
                    state = load_before_iteration(dataset, state)
                    self._binding.force_epochs()
            self._cursor = self._cursor._replace(initial_state=capture_idle_state(dataset))
        if isinstance(dataset, IterDataPipe):
            graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(self._fetcher.context.draw_key))
        self._iterator, self._has_ended = open_iterator(dataset, state), False
        self._has_state = has_complete_state(dataset) or is_stateful(self._iterator)

    def _iterate_samples(self, report: BatchReport) -> Iterator[Any]:
        error_count, iterator = 0, self._iterator
        while iterator is not None and not self._has_ended:
            try:
                sample = next(iterator)
            except StopIteration:
                self._has_ended = True
            except Exception as error:
                error_count += 1
                # An exception finishes a generator, so skipping would silently lose the rest.
                can_skip = self._fetcher.options.skips_errors and not inspect.isgenerator(iterator)
                if not can_skip or is_storage_failure(error) or error_count > _MAX_CONSECUTIVE_ERRORS:
                    error.add_note(f"while loading sample {self._sample_count} of the stream")
                    raise
                report.skip_reasons.append(f"sample {self._sample_count} of the stream: {error!r}")
            else:
                error_count = 0
                self._sample_count += 1
                yield sample

    @contextlib.contextmanager
    def _open_and_detect_draws(self) -> Iterator[None]:
        may_have_state = is_stateful(self._dataset) or not inspect.isgeneratorfunction(type(self._dataset).__iter__)
        earlier_states = get_global_states() if may_have_state and not self._cursor.group_count else None
        self._open_stream()
        yield
        if earlier_states is None or not self._has_state:
            return
        if find_consumed_states(earlier_states) or self._fetcher.scope.batch_generator is not None:
            self._cursor = self._cursor._replace(draws_randomly=True)

    def _probe_stream(self, options: StreamOptions) -> StreamResult:
        """Open the stream and read the first samples, which the first group will include."""
        report = BatchReport()
        with self._select_opening_seed(options), self._fetcher.epoch_scope, self._open_and_detect_draws():
            self._probed_samples = list(itertools.islice(self._iterate_samples(report), options.batch_size))
        size = len(self._dataset) if hasattr(type(self._dataset), "__len__") else None
        return StreamResult(self._cursor, report, digest=compute_sample_digest([size, self._probed_samples]))

    def _probe_again(self, options: StreamOptions) -> StreamResult:
        """Repeat the probe, without losing a sample."""
        if self._unopened_copy is None:
            self._reset_cursor(StreamCursor(state=self._cursor.initial_state))
            return self._probe_stream(options)
        reader = copy.copy(self)
        reader._dataset, self._unopened_copy = self._unopened_copy, None
        reader._reset_cursor(StreamCursor())
        return reader._probe_stream(options)

    def _read_group(self, options: StreamOptions) -> StreamResult:
        """Read the samples of one step, keep this rank's, and advance the cursor. An error becomes the batch."""
        started = perf_counter()
        group = StreamResult(self._cursor, BatchReport())
        digests: list[int] = []
        state = None
        try:
            with self._fetcher.epoch_scope:
                if self._iterator is None and not self._has_ended:
                    with self._open_and_detect_draws():
                        digests = self._collect_samples(group, options)
                else:
                    digests = self._collect_samples(group, options)
                if self._has_state:
                    state = capture_state(self._dataset, self._iterator)
                elif self._has_ended:  # for the next epoch of a persistent worker
                    state = capture_idle_state(self._dataset)
        except Exception as error:
            group.samples, group.batch = [], (Failure(error),)
        cursor, last_digest = self._cursor, extend_digest(0, digests)
        has_history = cursor.draws_randomly
        group.cursor = self._cursor = StreamCursor(
            cursor.group_count + 1,
            state,
            self._has_ended,
            None if cursor.digest is None else extend_digest(cursor.digest, (last_digest,)),
            last_digest,
            (cursor.checksum + sum(digests)) % 2**63 if options.computes_checksum else 0,
            has_history,
            self._recent_states[0] if has_history and cursor.group_count > 1 else None,
            cursor.initial_state if has_history or not self._has_state else None,
        )
        self._recent_states.append(state)
        group.report.fetch_seconds = perf_counter() - started
        return group

    def _collect_samples(self, group: StreamResult, options: StreamOptions) -> list[int]:
        """Fill `group`. Return the digests of its samples: of all where that matters, and otherwise of the last."""
        shard, cursor = options.shard, self._cursor
        size = options.batch_size * shard.world_size
        probed_samples, self._probed_samples = self._probed_samples, []
        samples = itertools.islice(itertools.chain(probed_samples, self._iterate_samples(group.report)), size)
        digests_all = not cursor.group_count or cursor.draws_randomly or options.computes_checksum
        digests, first_samples = [], []
        if shard.world_size == 1 and not digests_all:
            group.samples = list(samples)
            count, last_sample = len(group.samples), group.samples[-1] if group.samples else None
        else:
            count, last_sample = 0, None
            for count, last_sample in enumerate(samples, 1):
                if (count - 1) % shard.world_size == shard.rank:
                    group.samples.append(last_sample)
                if shard.remainder == "repeat" and count <= shard.world_size:
                    first_samples.append(last_sample)
                if digests_all:
                    digests.append(compute_sample_digest(last_sample))
        if count and not digests_all:
            digests.append(compute_sample_digest(last_sample))
        group.digest = digests[-1] if digests else 0
        if shard.remainder == "drop" and count < size:
            group.samples = []
        elif shard.remainder == "repeat" and 0 < count % shard.world_size <= shard.rank:
            group.samples.append(first_samples[shard.rank % len(first_samples)])
        elif shard.remainder == "balance" and 0 < count < shard.world_size and not options.returns_tail:
            logger.warning("the stream's last %d sample(s) are left out, as the restored epoch had planned", count)
            group.samples = []
        return digests

    def _read_group_with_lookahead(self, options: StreamOptions) -> StreamResult:
        """Return the next group or, if the stream ends within the one after, the samples of both."""
        group, self._lookahead = self._lookahead, None
        if group is None:
            with self._select_read_seed(options):
                group = self._read_group(options)
        if group.batch or group.cursor.has_ended:
            return group
        with self._select_read_seed(options):
            following = self._read_group(options)
        if following.batch or not following.cursor.has_ended:
            self._lookahead = following
            return group
        following.samples[:0] = group.samples
        following.report.skip_reasons[:0] = group.report.skip_reasons
        following.report.fetch_seconds += group.report.fetch_seconds
        return following

    def _collate_group(self, group: StreamResult) -> StreamResult:
        samples, group.samples, group.sample_count = group.samples, [], len(group.samples)
        if samples:
            self._fetcher.allocator.begin_batch()
            try:
                batch = self._fetcher.collate_samples(samples, group.report)
                group.batch = (self._fetcher.transform_batch(batch, group.report),)
            except Exception as error:
                group.batch = (Failure(error),)
        return group

    def _resume_stream(self, cursor: StreamCursor, options: StreamOptions) -> None:
        if not cursor.group_count and cursor.digest is not None:  # version 1 did not repeat the probe
            self._restart_stream(cursor.state, options)
        elif not cursor.group_count or (cursor.state is not None and not cursor.draws_randomly):
            self._reset_cursor(cursor)
        elif (
            self._replay_last_groups(cursor, options)
            or self._replay_epoch(cursor, cursor.initial_state, options)
            # The initial state may be the end of the previous pass, which `__iter__` would reset.
            or (cursor.initial_state is not None and self._replay_epoch(cursor, None, options))
        ):
            self._cursor = cursor
        else:
            raise RuntimeError(
                f"cannot resume {type(self._dataset).__qualname__}: replaying its first {cursor.group_count} batch(es) "
                "gave other samples than before the checkpoint. Its data has changed, or it draws from a generator "
                "that the loader does not seed; draw from feedline.get_generator(), or save it in state_dict"
            )

    def _restart_stream(self, state: IterableState | None, options: StreamOptions) -> None:
        self._reset_cursor(StreamCursor(state=state))
        if options.probe_key is not None:
            self._probe_stream(options)

    def _replay_last_groups(self, cursor: StreamCursor, options: StreamOptions) -> bool:
        """Resume two groups early. The first runs under the epoch's opening seed, so a shuffle in `__iter__` repeats.
        The second runs under its own, and shows whether the stream is as it was."""
        if cursor.earlier_state is None:
            return False
        self._reset_cursor(cursor._replace(group_count=cursor.group_count - 2, state=cursor.earlier_state))
        with self._select_opening_seed(options):
            self._read_group(options)
        with self._select_read_seed(options):
            replayed = self._read_group(options).cursor
        has_same_state = compute_sample_digest(replayed.state) == compute_sample_digest(cursor.state)
        return has_same_state and replayed.last_digest == cursor.last_digest

    def _replay_epoch(self, cursor: StreamCursor, state: IterableState | None, options: StreamOptions) -> bool:
        self._restart_stream(state, options)
        while self._cursor.group_count < cursor.group_count and not self._cursor.has_ended:
            with self._select_read_seed(options):
                self._read_group(options)
            self._cursor = self._cursor._replace(draws_randomly=cursor.draws_randomly)
        return self._cursor.group_count == cursor.group_count and cursor.digest in (None, self._cursor.digest)

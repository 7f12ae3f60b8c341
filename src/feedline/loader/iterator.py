"""One pass over a loader."""

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, Protocol, Self

from feedline.execution.failure import Failure
from feedline.loader.engine import LoaderEngine, RunningIteration
from feedline.loader.fetcher import LoadedBatch, SkippedBatch
from feedline.loader.history import History, assume_progress, take_snapshot
from feedline.loader.position import IterationStart, LoaderPosition
from feedline.loader.stats import BatchReport


class _Loader(Protocol):
    _history: History | None

    def __len__(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


class LoaderIterator:
    """After a batch has raised, `next` continues with the following one, as with torch."""

    def __init__(self, engine: LoaderEngine, loader: _Loader, is_deferred: bool) -> None:
        """With `is_deferred`, the iteration starts at the first `next`, by when an earlier iterator may be gone."""
        self._iteration: RunningIteration | None = None
        self._engine, self._tracker, self._stats, self._loader = engine, engine.tracker, engine.stats, loader
        # True until the first `next`: frameworks call `set_epoch` or load a checkpoint after creating the iterator.
        self._can_restart = True
        self._is_exhausted = False
        self._delivery_time, self._call_count = 0.0, 0
        self._lookahead: collections.deque[LoadedBatch | BaseException] = collections.deque()
        if not is_deferred:
            self.start_iteration()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __reduce__(self) -> Any:
        raise TypeError("a loader's iterator cannot be pickled; save loader.state_dict()")

    @property
    def is_open(self) -> bool:
        return self._iteration is not None

    def start_iteration(self) -> None:
        """Start the iteration if it is still to start. Nothing starts for an epoch that is already complete."""
        if self._can_restart and self._iteration is None:
            start = self._engine.get_next_start()
            if not _names_completed_epoch(start):
                self._iteration = self._engine.start_iteration(start)
                self._call_count = self._engine.propagator.count_user_calls()

    def __next__(self) -> Any:
        started = perf_counter()
        if self._can_restart:
            self._confirm_start()
        stats, history = self._stats, self._loader._history
        while True:
            if self._iteration is None:
                raise StopIteration if self._is_exhausted else RuntimeError("this iterator was closed, or has failed")
            progress, batches, _ = self._iteration
            previous = None if history is None else take_snapshot(progress)
            try:
                batch, step, source_state, report = self._pop_lookahead() if self._lookahead else next(batches)
            except StopIteration:
                self._finish_iteration()
                continue
            except BaseException:
                self.close()
                raise
            if type(report) is BatchReport:
                stats.add_report(report)
                if report.dataset_state is not None:
                    copy_index, dataset_state = report.dataset_state
                    progress.dataset_states[copy_index] = dataset_state
            else:
                stats.fetch_seconds += report  # type: ignore[operator]
            if type(batch) is Failure:
                progress.failed_steps.append(step)
                raise _get_batch_error(batch)
            if step == progress.step and not progress.later_steps:  # the usual case of `record_step`, without a call
                progress.step = step + 1
                if source_state is not None:
                    progress.source_state = source_state
            else:
                progress.record_step(step, source_state)
            if type(batch) is not SkippedBatch:
                break
        progress.delivered_count += 1
        if history is not None and previous is not None:
            history.append(previous)
        if self._tracker.current is not progress:
            self._tracker.record_delivery(progress)
        stats.batches += 1
        stats.step_seconds += started - (self._delivery_time or started)
        self._delivery_time = now = perf_counter()
        stats.wait_seconds += now - started
        return batch

    def has_next_batch(self) -> bool:
        """Call after a batch. Where the plan cannot tell, one batch is read ahead, which states do not count."""
        if self._iteration is None:
            return False
        progress, batches, _ = self._iteration
        config, schedule = self._engine.config, progress.schedule
        if schedule is not None and config.on_error == "raise":
            return progress.step + len(progress.later_steps) < schedule.local_step_count
        if not self._lookahead:
            self._read_ahead(batches)
        if not isinstance(self._lookahead[-1], StopIteration):
            return True
        if not (config.is_stream and config.remainder == "uneven" and config.is_sharded) and schedule is None:
            progress.step_count = progress.step
        return False

    def _read_ahead(self, batches: Iterator[LoadedBatch]) -> None:
        started = perf_counter()
        try:
            self._lookahead.append(loaded := next(batches))
            while type(loaded[0]) is SkippedBatch:
                self._lookahead.append(loaded := next(batches))
        except Exception as error:  # it belongs to the next step
            self._lookahead.append(StopIteration() if isinstance(error, StopIteration) else error)
        self._delivery_time = perf_counter()
        self._stats.wait_seconds += self._delivery_time - started

    def _pop_lookahead(self) -> LoadedBatch:
        if isinstance(self._lookahead[0], BaseException):
            raise self._lookahead.popleft()  # type: ignore[misc]
        return self._lookahead.popleft()  # type: ignore[return-value]

    def skip_to_step(self, step: int) -> None:
        """Call before the first batch. Only a sampler or stream that cannot seek has the skipped batches read."""
        self.start_iteration()
        if self._iteration is None or step <= self._iteration.progress.step:
            return
        progress = self._iteration.progress
        if progress.schedule is None:
            for _ in range(step - progress.step):
                if next(self, self) is self:
                    break
            return
        with assume_progress(
            self._tracker, progress, step=min(step, progress.schedule.step_count), delivered_count=step
        ):
            checkpoint = self._engine.get_checkpoint()
        self._stop_iteration()
        self._engine.restore_checkpoint(*checkpoint)
        self._tracker.set_epoch(progress.start.position.epoch)

    def _confirm_start(self) -> None:
        engine, tracker = self._engine, self._tracker
        is_current = self._iteration is not None and tracker.current is self._iteration.progress
        if is_current and self._call_count == engine.propagator.count_user_calls():  # nothing has moved the loader
            self._can_restart = False
            return
        start = engine.get_next_start()
        if self._iteration is not None:
            progress = self._iteration.progress
            position, begun = start.position, progress.start
            is_same_boundary = position.epoch == begun.position.epoch and start.peek_count == begun.peek_count
            is_same_boundary &= not (start.is_restored or begun.is_restored)
            if (
                (position is begun.position or is_same_boundary)
                and (tracker.current is None or tracker.current is progress)
                and not _names_completed_epoch(start)
                and engine.propagator.resolve_epochs(start) == progress.target_epochs
            ):
                tracker.adopt_iteration(progress, start)
            else:
                self._stop_iteration()
        self.start_iteration()
        self._can_restart = False
        if self._iteration is None:
            position = dataclasses.replace(start.position, unclosed_target_epochs=None)
            tracker.move_to(dataclasses.replace(start, position=position, requested_epoch=None))
            self._is_exhausted = True

    def _finish_iteration(self) -> None:
        assert self._iteration is not None
        engine, progress = self._engine, self._iteration.progress
        progress.is_exhausted = self._is_exhausted = True
        self._stop_iteration()
        start, config = progress.start, engine.config
        if progress.delivered_count or not start.loads_states or start.position.source_state is None:
            return
        # A sampler or stream that has loaded a state from its very end is only now found to be there.
        is_named = start.requested_epoch is not None or engine.propagator.was_called_since_restore()
        # With "uneven", other ranks may still be inside this epoch.
        ends_alone = config.is_stream and config.remainder == "uneven" and config.get_shard_spec().world_size > 1
        ends_alone &= start.position.plan_version > 1
        if not (start.position.is_mid_epoch and (is_named or ends_alone)):
            self._is_exhausted = False
            epoch = start.position.epoch + start.position.is_mid_epoch
            position = LoaderPosition(epoch, plan_version=start.position.plan_version)
            self._tracker.move_to(dataclasses.replace(start, position=position, is_restored=False, loads_states=False))
            self._iteration = engine.start_iteration(engine.get_next_start())

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state at this iterator's position, whichever other iterators exist."""
        self.start_iteration()
        current = self._tracker.current
        self._tracker.current = self._iteration.progress if self._iteration else current
        try:
            return self._loader.state_dict()
        finally:
            self._tracker.current = current

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from `state_dict` at the next batch."""
        self._loader.load_state_dict(state_dict)
        self._stop_iteration()
        self._can_restart, self._is_exhausted = True, False

    def _stop_iteration(self) -> None:
        iteration, self._iteration = self._iteration, None
        self._lookahead.clear()
        if iteration is not None:
            iteration.cleanup.close()

    def close(self) -> None:
        self._can_restart = False
        self._stop_iteration()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then modules are cleared, and exit handlers have stopped the workers
            self._stop_iteration()


def _names_completed_epoch(start: IterationStart) -> bool:
    return start.requested_epoch is not None and start.requested_epoch < start.position.epoch


def _get_batch_error(failure: Failure) -> BaseException:
    error = failure.take_error()
    if not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError("user code raised StopIteration, which would have ended the epoch early")
    wrapped.__cause__ = error
    return wrapped

"""A pass that tells Accelerate which batch is the last, as `accumulate` and `gather_for_metrics` require."""

import dataclasses
import weakref
from typing import Any

from feedline.loader.accelerate_state import get_gradient_state
from feedline.loader.iterator import LoaderIterator


def is_accumulating_without_loader() -> bool:
    """Whether Accelerate accumulates gradients, and has no loader from which to learn that the epoch ends."""
    state = get_gradient_state()
    return state is not None and state.num_steps > 1 and state.sync_with_dataloader and not state.in_dataloader


@dataclasses.dataclass(eq=False)
class _PassStatus:
    """The attributes that `GradientState` reads from the active loader."""

    end_of_dataloader: bool = False
    # The samples of the last step, over all ranks, that are not repeats. 0 if it has no repeats.
    remainder: int = 0


class ReportingIterator(LoaderIterator):
    _status: _PassStatus | None = None

    def __next__(self) -> Any:
        batch = LoaderIterator.__next__(self)
        if self._status is None:
            state, self._status = get_gradient_state(), _PassStatus()
            state._add_dataloader(self._status)
            # `GradientState` has a weak reference, which must not die while it is listed.
            self._remove_status = weakref.finalize(self, state._remove_dataloader, self._status)
            self._remove_status.atexit = False
        if not self.has_next_batch():
            self._status.end_of_dataloader, self._status.remainder = True, self._count_last_samples()
        return batch

    def _count_last_samples(self) -> int:
        schedule = self._iteration.progress.schedule if self._iteration else None
        if schedule is None or schedule.get_batch_starts(schedule.batch_count) <= schedule.epoch_size:
            return 0
        return schedule.epoch_size - schedule.get_position_after(schedule.step_count - 1)

    def _stop_iteration(self) -> None:
        if self._status is not None:
            self._status = None
            self._remove_status()
        super()._stop_iteration()

"""Where an iteration starts, and how far it has come."""

import collections
import dataclasses
from typing import Any

from feedline.loader.block_shuffle import BlockPlanState
from feedline.sampling.schedule import Schedule

# The planning algorithms that new epochs use. A restored epoch keeps those with which it began.
PLAN_VERSION = 2

# An epoch for the sampler, then one for each dataset that has `set_epoch`. None leaves the target as it is.
TargetEpochs = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class LoaderPosition:
    """A point in the data: `step` steps into the schedule that began at position `schedule_start` of `epoch`."""

    epoch: int = 0
    schedule_start: int = 0
    step: int = 0
    # Steps beyond `step` that were delivered out of order.
    later_steps: tuple[int, ...] = ()
    # The samples that all ranks have received, and the world size, batch size and remainder that gave `step`.
    sample_position: int = 0
    layout: tuple[Any, ...] = ()
    # The planner's record of a user's sampler or of an iterable dataset.
    source_state: Any = None
    # The `state_dict` of each copy of a map-style dataset.
    dataset_states: tuple[Any, ...] = ()
    target_epochs: TargetEpochs = ()
    # Set if this is the end of the previous epoch, and the loop over that epoch had not ended.
    unclosed_target_epochs: TargetEpochs | None = None
    plan_version: int = PLAN_VERSION
    # Whether a token budget is planned in windows. The epoch of a state before version 3 is not.
    has_budget_windows: bool = True
    # Where a mix changed within this epoch. The plan orders only the rows from there on.
    first_position: int = 0
    # Set within an epoch in which ranks own blocks.
    block_plan: BlockPlanState | None = None
    # The `MixState` of a checkpoint, while it is saved or loaded.
    mix_state: Any = None

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.schedule_start or self.step or self.later_steps)


@dataclasses.dataclass(frozen=True)
class IterationStart:
    position: LoaderPosition = LoaderPosition()
    is_restored: bool = False
    # Whether the sampler or dataset may be elsewhere, and so must load the states in `position`.
    loads_states: bool = False
    # The argument of the `set_epoch` call that led here.
    requested_epoch: int | None = None
    # How many iterations in a row were dropped here after one batch.
    peek_count: int = 0


class Progress:
    """One iteration. It counts the batches that were delivered, never those that were prefetched."""

    def __init__(self, start: IterationStart, revision: int) -> None:
        self.start, self.revision = start, revision
        self.step, self.source_state = start.position.step, start.position.source_state
        self.later_steps: dict[int, Any] = dict.fromkeys(start.position.later_steps)
        self.failed_steps: list[int] = []
        self.dataset_states: list[Any] = []
        self.delivered_count = 0
        self.is_exhausted = self.is_closed = self.is_monitored = False
        # Set while the iteration is planned, as far as they are known.
        self.schedule: Schedule | None = None
        self.step_count: int | None = None
        self.block_plan = start.position.block_plan
        self.layout: tuple[Any, ...] = ()
        self.target_epochs: TargetEpochs = ()
        self.seeds: Any = None
        # How many peeks in a row can stay at `start`.
        self.max_peek_count = 1
        # For `EpochTracker`: by `delivered_count`, the signs that another iteration has replaced this one.
        self.replacement_counts: collections.Counter[int] = collections.Counter()

    @property
    def is_running(self) -> bool:
        return self.delivered_count > 0 and not self.is_closed

    @property
    def is_complete(self) -> bool:
        return self.is_exhausted or (self.delivered_count > 0 and self.step == self.step_count)

    @property
    def is_unused(self) -> bool:
        return not self.delivered_count and not self.is_exhausted

    def record_step(self, step: int, source_state: Any) -> None:
        # A failed batch counts only once a later one is delivered, so a job that it ends resumes with it.
        self.later_steps |= dict.fromkeys(self.failed_steps) | {step: source_state}
        self.failed_steps.clear()
        while self.step in self.later_steps:
            state = self.later_steps.pop(self.step)
            self.source_state = self.source_state if state is None else state
            self.step += 1

    def get_resume_step(self) -> int:
        is_later_peek = self.delivered_count == 1 and self.start.peek_count > 1
        return self.step + self.start.peek_count if is_later_peek else self.step  # earlier peeks gave the steps before

    def get_plan_position(self) -> LoaderPosition:
        """Return the part of the position that decides the epoch's order."""
        origin = self.start.position
        return LoaderPosition(
            origin.epoch,
            target_epochs=self.target_epochs,
            plan_version=origin.plan_version,
            has_budget_windows=origin.has_budget_windows,
            first_position=origin.first_position,
            block_plan=self.block_plan,
        )

    def get_position(self) -> LoaderPosition:
        origin = self.start.position
        if self.is_complete:
            return LoaderPosition(
                origin.epoch + 1, unclosed_target_epochs=None if self.is_exhausted else self.target_epochs
            )
        if not self.delivered_count:
            return origin
        step, later_steps = self.get_resume_step(), tuple(sorted(self.later_steps))
        if step != self.step:
            later_steps = ()
            if step == self.step_count:
                return LoaderPosition(origin.epoch + 1)
        return dataclasses.replace(
            origin,
            schedule_start=self.schedule.start if self.schedule else 0,
            step=step,
            later_steps=later_steps,
            sample_position=self.schedule.get_position_after(step) if self.schedule else 0,
            layout=self.layout,
            block_plan=self.block_plan,
            source_state=self.source_state,
            dataset_states=tuple(self.dataset_states),
            target_epochs=self.target_epochs,
            unclosed_target_epochs=None,
        )

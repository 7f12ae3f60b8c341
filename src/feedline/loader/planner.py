"""The interface between the engine and the three kinds of order: planned, sampled and streamed."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from feedline.execution.base import Executor
from feedline.execution.failure import Failure
from feedline.execution.scheduling import FinishedTask, run_tasks
from feedline.loader.config import LoaderConfig
from feedline.loader.fetcher import EpochContext, LoadedBatch
from feedline.loader.position import LoaderPosition, Progress
from feedline.loader.seeds import Seeds
from feedline.loader.stats import LoaderStats
from feedline.loader.worker import WorkerRequest
from feedline.sampling.plan import IndexBlock


@dataclasses.dataclass(frozen=True)
class Iteration:
    config: LoaderConfig
    progress: Progress
    seeds: Seeds
    stats: LoaderStats
    # Whether another iteration is running, whose sampler or stream this one must not disturb.
    is_nested: bool
    # Starts or reuses the workers. Called once the plan is known to be valid.
    acquire_executor: Callable[[], tuple[Executor, EpochContext]]
    # Closed when the iteration ends.
    cleanup: contextlib.ExitStack


class Planner(Protocol):
    def start_iteration(self, iteration: Iteration) -> Iterator[LoadedBatch]:
        """Return the iteration's batches, and fill in what its `Progress` needs to give a position."""

    def capture_source_state(self, config: LoaderConfig, epoch: int, includes_cursor: bool) -> Any:
        """Return the `source_state` from which `epoch` would begin now.

        The cursor of an abandoned pass is left out: loading it would skip samples that `__iter__` would start over.
        """

    def validate_position(self, config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> None:
        """Raise `ValueError` if an iteration cannot start at the mid-epoch `position`."""


def require_same_layout(config: LoaderConfig, position: LoaderPosition, subject: str) -> None:
    if position.layout != config.get_layout():
        raise ValueError(
            f"a mid-epoch state of {subject} requires the same world size, batch size and remainder: "
            f"state_dict has {position.layout}, but the loader has {config.get_layout()}"
        )


def load_blocks(iteration: Iteration, blocks: Iterator[IndexBlock]) -> Iterator[LoadedBatch]:
    """Run `blocks` on the iteration's executor. A worker takes one batch at a time."""
    config = iteration.config
    executor, context = iteration.acquire_executor()
    if config.num_workers:
        blocks = itertools.chain.from_iterable(map(IndexBlock.split_batches, blocks))

    def create_request(worker_id: int) -> WorkerRequest | None:
        block = next(blocks, None)
        return None if block is None else WorkerRequest(context, block)

    tasks = run_tasks(
        executor, create_request, iteration.progress.step, config.prefetch_count, config.delivers_in_order
    )
    return itertools.chain.from_iterable(map(_get_loaded_batches, tasks))


def _get_loaded_batches(task: FinishedTask) -> Iterable[LoadedBatch]:
    _, request, results = task
    if isinstance(results, Failure):
        return [(results, request.task.first_step, None, 0.0)]
    # Popping leaves no reference that would keep a delivered batch's memory from reuse.
    return map(results.pop, [0] * len(results)) if isinstance(results, list) else results

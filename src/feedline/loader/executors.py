"""Create a loader's executors, and keep what outlives an iteration: persistent workers and buffers."""

import contextlib
import os
from typing import Any

from feedline.batch.allocators import DEFAULT_BATCH_CAPACITY, Allocator, BufferPool
from feedline.batch.pinnable import PinnablePool
from feedline.execution.base import Executor
from feedline.execution.inline import InlineExecutor
from feedline.execution.processes import ProcessExecutor
from feedline.execution.threads import ThreadExecutor
from feedline.loader.config import LoaderConfig
from feedline.loader.worker import LoaderJob


def get_worker_count(config: LoaderConfig) -> int:
    # Threads share `get_worker_info()`, by which a stream would split itself, so one thread reads a stream.
    return config.num_workers if config.uses_processes or (config.num_workers and not config.is_stream) else 1


class ExecutorPool:
    def __init__(self) -> None:
        self._allocator, self._pinnable_pool = BufferPool(), PinnablePool()
        self._idle: tuple[Executor, LoaderJob, Any] | None = None
        self._spare_slots: list[Any] = []
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return ExecutorPool, ()

    def close_idle_executor(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None:
            idle[0].close()

    def close(self) -> None:
        self._allocator, self._pinnable_pool = BufferPool(), PinnablePool()
        self.close_idle_executor()
        self._spare_slots.clear()

    def _forget_after_fork(self) -> None:
        """A forked copy of the loader must not share the original's workers or memory."""
        if self._pid != os.getpid():
            ExecutorPool.__init__(self)

    def get_pinnable_pool(self) -> PinnablePool:
        self._forget_after_fork()
        return self._pinnable_pool

    def acquire_executor(self, config: LoaderConfig, job: LoaderJob, cleanup: contextlib.ExitStack) -> Executor:
        """Return an executor for one iteration. `cleanup` releases it."""
        self._forget_after_fork()
        # Threads share the pool, which must remember all their batches in flight.
        batch_capacity = DEFAULT_BATCH_CAPACITY + config.prefetch_count * get_worker_count(config)
        if self._allocator.batch_capacity != batch_capacity:
            self._allocator = BufferPool(batch_capacity)
        allocator: Allocator = self._pinnable_pool if job.options.has_device else self._allocator
        if not config.num_workers:
            return InlineExecutor(job, allocator)
        # Workers can be reused only for the same job. Identity is compared, because user objects may lack equality.
        signature = config.num_workers, config.timeout, job.options[1:], id(job.options.collator), id(job.dataset)
        if self._idle is not None and not self._idle[0].is_closed and self._idle[2] == signature:
            (executor, job, _), self._idle = self._idle, None
        elif config.uses_processes:
            context = config.multiprocessing_context
            executor = ProcessExecutor(job, config.num_workers, context, config.timeout, self._spare_slots)
        else:
            executor = ThreadExecutor(job, get_worker_count(config), allocator, config.timeout)
        is_kept = config.persistent_workers and job.dataset is config.dataset
        cleanup.callback(self._release_executor, (executor, job, signature), is_kept)
        return executor

    def _release_executor(self, entry: tuple[Executor, LoaderJob, Any], is_kept: bool) -> None:
        executor = entry[0]
        if is_kept and not executor.is_closed:
            executor.cancel_tasks()
            self.close_idle_executor()
            self._idle = entry
        else:
            executor.close()

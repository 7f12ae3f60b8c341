"""Threads that all loaders of a process share, so that two loaders do not start two threads for each core."""

import functools
import os

from feedline.batch.allocators import DEFAULT_ALLOCATOR
from feedline.execution.base import TaskRunner, WorkerContext
from feedline.execution.threads import ThreadExecutor


class _CallJob:
    def start_worker(self, context: WorkerContext) -> TaskRunner:
        return lambda function: [function()]


def get_shared_executor(thread_count: int) -> ThreadExecutor:
    """Return an executor whose tasks are functions without arguments."""
    return _create_executor(thread_count, os.getpid())  # threads do not survive a fork


@functools.cache
def _create_executor(thread_count: int, pid: int) -> ThreadExecutor:
    return ThreadExecutor(_CallJob(), thread_count, DEFAULT_ALLOCATOR, timeout=0)

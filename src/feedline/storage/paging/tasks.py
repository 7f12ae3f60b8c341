"""Threads for downloads and reads, and announcements of the blocks that they fetch ahead of the reader."""

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from feedline.batch.background_load import run_in_background
from feedline.storage.paging.retention import Priority, Retained

# Enough requests in flight for 1 GB/s at a latency of 80 ms.
DOWNLOAD_THREAD_COUNT = 16
# Each pin is a memory mapping, of which a process may have about 65,000.
_MAX_PINS_PER_ANNOUNCEMENT = 4096
_EXIT_TIMEOUT_SECONDS = 2.0


class _TaskQueue:
    """Unlike with `ThreadPoolExecutor`, a stalled download does not keep the interpreter from exiting."""

    def __init__(self, max_thread_count: int) -> None:
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue()
        self._max_thread_count, self._thread_count = max_thread_count, 0
        self._pid = os.getpid()
        atexit.register(self._close_queue)

    def submit_task(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        if self._thread_count < min(self._tasks.unfinished_tasks, self._max_thread_count):
            self._thread_count += 1
            threading.Thread(target=self._run_tasks, name="feedline-blocks", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            run_in_background(self._tasks.get())
            self._tasks.task_done()

    def _close_queue(self) -> None:
        """A thread that is inside a native library when the interpreter exits may abort the process."""
        for announcement in list(_announcements):
            announcement.release_blocks()
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while self._pid == os.getpid() and self._tasks.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


@functools.cache
def _get_queue(purpose: str, thread_count: int, pid: int) -> _TaskQueue:
    return _TaskQueue(thread_count)


def map_concurrently(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return `function(item)` for each item. An error cancels the calls that have not started."""
    if len(items) <= 1:
        return list(map(function, items))
    futures: list[Future[Any]] = [Future() for _ in items]
    tasks = _get_queue("demand", DOWNLOAD_THREAD_COUNT, os.getpid())
    try:
        for index, item in enumerate(items):
            tasks.submit_task(functools.partial(_set_result, weakref.ref(futures[index]), function, item))
        return [futures[index].result() for index in range(len(futures))]
    finally:
        futures.clear()  # this frame is in an error's traceback, which must not keep the other results pinned


def _set_result(reference: "weakref.ref[Future[Any]]", function: Callable[[Any], Any], item: Any) -> None:
    if (future := reference()) is not None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)
            del future


# Fetches one block, and returns an object that pins it. Its argument tells whether the block is still needed.
PrefetchTask = Callable[[Callable[[], bool]], Any]


class Announcement:
    """Blocks that are fetched in order, and pinned until they are released or this object is freed."""

    def __init__(self, tasks: Iterable[tuple[PrefetchTask, int]]) -> None:
        """Each task is paired with the number of threads that suits its source."""
        self._pins: Retained[list[Any]] = Retained(Priority.READ_AHEAD)
        self._is_released = False
        _announcements.add(self)
        for task, thread_count in tasks:
            run_task = functools.partial(_run_prefetch_task, weakref.ref(self), task)
            _get_queue("read-ahead", thread_count, os.getpid()).submit_task(run_task)

    def release_blocks(self) -> None:
        self._is_released, self._pins.value = True, None

    def _add_pin(self, pin: Any) -> None:
        pins = self._pins.value = self._pins.value or []
        if len(pins) < _MAX_PINS_PER_ANNOUNCEMENT:
            pins.append(pin)
        if self._is_released:
            self._pins.value = None


_announcements: weakref.WeakSet[Announcement] = weakref.WeakSet()


def _run_prefetch_task(reference: "weakref.ref[Announcement]", task: PrefetchTask) -> None:
    def is_needed() -> bool:
        return not getattr(reference(), "_is_released", True)

    with contextlib.suppress(Exception):  # the read that needs the block tries again, and raises the error
        if is_needed() and (pin := task(is_needed)) is not None and (announcement := reference()) is not None:
            announcement._add_pin(pin)

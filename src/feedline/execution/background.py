"""Advance an iterator ahead of its consumer."""

import collections
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from feedline.execution.failure import Failure

T = TypeVar("T")

END: Any = object()


def read_ahead(items: Iterator[T], count: int, cancel_item: Callable[[T], object]) -> Iterator[T]:
    """Yield `items`, with `count` more already taken on this thread. An error is raised in its turn."""
    taken: collections.deque[T] = collections.deque()
    try:
        try:
            for item in items:
                taken.append(item)
                del item  # it would keep a delivered batch's memory from reuse
                if len(taken) > count:
                    yield taken.popleft()
        except Exception:
            while taken:
                yield taken.popleft()
            raise
        while taken:
            yield taken.popleft()
    finally:
        for item in taken:
            cancel_item(item)


class BackgroundReader:
    """A thread that reads one item for each `request_item`. After the last item come `END`, or a `Failure`."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        stop_event = threading.Event()
        arguments = items, self._requests, self.results, stop_event
        thread = threading.Thread(target=_read_items, args=arguments, name="feedline-prefetch", daemon=True)
        self._finalizer = weakref.finalize(self, _stop_thread, self._requests, stop_event, thread)
        thread.start()

    def request_item(self) -> None:
        self._requests.put(None)

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._finalizer.alive and not is_finalizing():  # by then, modules are cleared
            self._finalizer()
            self.results = queue.SimpleQueue()
            self.results.put(END)


def _read_items(
    items: Iterator[Any],
    requests: queue.SimpleQueue[None],
    results: queue.SimpleQueue[Any],
    stop_event: threading.Event,
) -> None:
    try:
        while requests.get() is None and not stop_event.is_set():
            results.put(next(items))
    except StopIteration:
        pass
    except BaseException as error:
        results.put(Failure(error))
    results.put(END)


def _stop_thread(requests: queue.SimpleQueue[None], stop_event: threading.Event, thread: threading.Thread) -> None:
    stop_event.set()
    requests.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(1)  # it may be blocked in its source, and is a daemon for that reason

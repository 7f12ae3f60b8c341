"""Cleanup that calls a device's runtime. The garbage collector may ask for it on any thread, and in a forked child."""

import os
import sys
import threading
from collections.abc import Callable

from feedline.batch.accelerators import CopyEngine

_postponed: list[tuple[int, Callable[[], None]]] = []


def create_cleanup(engine: CopyEngine, clean_up: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls `clean_up` if this thread is its caller and may, and otherwise postpones it."""
    pid, thread_id, is_finalizing = os.getpid(), threading.get_ident(), sys.is_finalizing

    def request_cleanup() -> None:
        if not is_finalizing() and os.getpid() == pid:
            _postponed.append((pid, clean_up))
            if threading.get_ident() == thread_id and not engine.is_capturing():
                run_postponed_cleanups()

    return request_cleanup


def run_postponed_cleanups() -> None:
    while _postponed:
        pid, clean_up = _postponed.pop(0)
        if pid == os.getpid():
            clean_up()

"""Whether threads are downloading or verifying blocks. Torch's idle threads would spin on the cores that they need."""

import threading
from collections.abc import Callable

busy_thread_ids: set[int] = set()


def run_in_background(task: Callable[[], None]) -> None:
    busy_thread_ids.add(threading.get_ident())
    try:
        task()
    finally:
        busy_thread_ids.discard(threading.get_ident())

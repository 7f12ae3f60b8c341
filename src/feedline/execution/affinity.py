"""The cores on which a process may run. This module does not import torch."""

import contextlib
import os


def count_cores(pid: int = 0) -> int:
    """Return the number of cores on which process `pid`, by default this one, may run."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux has affinities
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1

"""A loader's state before its last batches, for a framework that takes batches before it uses them."""

import collections
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from feedline.loader.position import Progress
from feedline.loader.tracker import EpochTracker

# A `Progress`, and what a delivery changes in it. This is recorded for every batch, where a position would be slow.
Snapshot = tuple[Progress, dict[str, Any]]
History = collections.deque[Snapshot]


def take_snapshot(progress: Progress) -> Snapshot:
    return progress, {
        "step": progress.step,
        "source_state": progress.source_state,
        "delivered_count": progress.delivered_count,
        "later_steps": progress.later_steps.copy(),
        "dataset_states": progress.dataset_states.copy(),
    }


@contextlib.contextmanager
def assume_progress(tracker: EpochTracker, progress: Progress, **attributes: Any) -> Iterator[None]:
    """Inside, the loader's state is that of `progress` with `attributes`, while its loop has not ended."""
    current, assumed = tracker.current, copy.copy(progress)
    vars(assumed).update(attributes, is_exhausted=False)
    tracker.current = assumed
    try:
        yield
    finally:
        tracker.current = current

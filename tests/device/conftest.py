import gc
import threading

import pytest

from feedline.batch import accelerators, device_cleanup
from tests.device.late_copies import LateCopyEngine


@pytest.fixture
def late_engine(monkeypatch):
    """With this, `device="meta"` gives batches on the CPU, through the whole path of a GPU."""
    engine = LateCopyEngine()
    monkeypatch.setattr(accelerators, "get_copy_engine", lambda device: engine)
    yield engine
    gc.collect()
    device_cleanup.run_postponed_cleanups()
    assert not engine.faults and not engine.pinned_sizes and engine.finished_count == len(engine.copies)
    assert engine.thread_ids <= {threading.get_ident()}  # another thread's call could break a graph capture

"""Tell the kernel which pages of mapped files are needed. By default, one fault also reads hundreds of others."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.tree.dtype_names import Array

# The kernel reads at most the device's read-ahead size for one call, which is this by default.
_MAX_ADVICE_BYTES = 128 << 10
_MADV_POPULATE_READ = 22

if sys.platform == "linux":
    import resource

    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def request_pages(start_addresses: Array, stop_addresses: Array) -> bool:
    """Start to read these ranges of mapped memory, and return whether any page was not in the page cache."""
    is_nonempty = stop_addresses > start_addresses
    if sys.platform != "linux" or not is_nonempty.any():
        return False
    order = start_addresses[is_nonempty].argsort()
    starts = start_addresses[is_nonempty][order] & -mmap.PAGESIZE
    stops = np.maximum.accumulate(stop_addresses[is_nonempty][order] + mmap.PAGESIZE - 1 & -mmap.PAGESIZE)
    has_gap = starts[1:] > stops[:-1]
    # Unlike mincore, this count also tells the truth about files that the user cannot write.
    input_count = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    for start, stop in zip(starts[np.append(True, has_gap)].tolist(), stops[np.append(has_gap, True)].tolist()):
        for address in range(start, stop, _MAX_ADVICE_BYTES):
            _madvise(address, min(stop - address, _MAX_ADVICE_BYTES), mmap.MADV_WILLNEED)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > input_count


def load_buffer(buffer: Any) -> None:
    """Read a mapped Arrow buffer into the page cache, without the GIL. Unlike `request_pages`, it gets large pages."""
    start, stop = buffer.address & -mmap.PAGESIZE, buffer.address + len(buffer)
    if sys.platform == "linux" and _madvise(start, stop - start, _MADV_POPULATE_READ):  # added in Linux 5.14
        request_pages(np.array([start]), np.array([stop]))


@contextlib.contextmanager
def read_single_pages(buffer: Any) -> Iterator[None]:
    """Make each fault in `buffer`, a whole mapped file, read only its own page."""
    if sys.platform == "linux":
        _madvise(buffer.address, len(buffer), mmap.MADV_RANDOM)
    try:
        yield
    finally:
        if sys.platform == "linux":
            _madvise(buffer.address, len(buffer), mmap.MADV_NORMAL)

"""Host memory that is reused for many batches, and so is worth pinning once for direct copies to a device."""

import dataclasses
import functools
import mmap
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.batch.accelerators import CopyEngine
from feedline.batch.allocators import Allocator, add_headroom, lease_buffer
from feedline.batch.device_cleanup import create_cleanup
from feedline.tree.arrays import LARGE_BUFFER_BYTES
from feedline.tree.dtype_names import Array

# A request takes no buffer that is more than this many times its size, which larger requests would then lack.
_MAX_SIZE_FACTOR = 8


@dataclasses.dataclass(eq=False)
class Region:
    reference: weakref.ref[Array]
    address: int
    size: int
    # Pinning commits pages, so only as many are pinned as batches have used, but at least this many bytes.
    min_pinned_size: int
    pinned_size: int = 0
    # Undoes the pinning, at the latest when the memory's last user has gone.
    finalizer: Any = None


_regions: dict[int, Region] = {}


def mark_pinnable(memory: Array, min_pinned_size: int = 0) -> Array:
    """`memory` must be a shared mapping, whose pages a fork leaves in place, and the base of all views of it."""
    address = memory.ctypes.data
    reference = weakref.ref(memory, lambda _, regions=_regions: regions.pop(address, None))  # type: ignore[misc]
    _regions[address] = Region(reference, address, len(memory), min_pinned_size)
    return memory


def find_region(address: int) -> Region | None:
    return next((each for each in list(_regions.values()) if 0 <= address - each.address < each.size), None)


def is_pinned(memory: Array) -> bool:
    region = _regions.get(memory.ctypes.data)
    return region is not None and region.finalizer is not None


def pin_regions(engine: CopyEngine, extents: Iterable[tuple[Region, int]]) -> None:
    """Pin each region up to the address beside it. No copy from these regions may be running."""
    for region, stop_address in sorted(extents, key=lambda extent: -extent[1]):
        if stop_address - region.address <= region.pinned_size:
            continue
        if region.finalizer is not None:
            region.finalizer.detach()
            engine.unpin_memory(region.address)
        size = max(add_headroom(stop_address - region.address), region.min_pinned_size)
        region.pinned_size, region.finalizer, memory = min(size, region.size), None, region.reference()
        if memory is not None and engine.pin_memory(region.address, region.pinned_size):
            # The base keeps the mapping until it is unpinned. A new mapping there would be read from the old pages.
            unpin = functools.partial(_unpin_memory, engine, region.address, memory.base)
            region.finalizer = weakref.finalize(memory, create_cleanup(engine, unpin))
            region.finalizer.atexit = False


def _unpin_memory(engine: CopyEngine, address: int, base: Any) -> None:
    engine.unpin_memory(address)


class PinnablePool(Allocator):
    """Reuses each buffer once it is unreferenced, so it has only as many as were in use at once. Thread-safe.

    Torch's pinned allocator rounds sizes up to powers of two, and may not be called during a graph capture.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[Array, weakref.ref[Array]]] = []

    def allocate_bytes(self, size: int) -> Array:
        with self._lock:
            free = sorted(
                (len(buffer), index) for index, (buffer, lease) in enumerate(self._entries) if lease() is None
            )
            free = [entry for entry in free if entry[0] <= _MAX_SIZE_FACTOR * size + LARGE_BUFFER_BYTES]
            index = next((index for free_size, index in free if free_size >= size), free[-1][1] if free else None)
            buffer = None if index is None else self._entries.pop(index)[0]
            if buffer is None or len(buffer) < size:  # replacing a smaller one keeps their number
                capacity = add_headroom(size)
                buffer = mark_pinnable(np.frombuffer(mmap.mmap(-1, capacity), np.uint8), capacity)
            lease = lease_buffer(buffer[:size])
            self._entries.append((buffer, weakref.ref(lease)))
        return lease

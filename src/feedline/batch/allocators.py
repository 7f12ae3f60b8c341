"""Allocators for large batch leaves. Page faults on new memory cost more than the copy that fills it."""

import collections
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from feedline.tree.arrays import LARGE_BUFFER_BYTES, STORAGE_DTYPES
from feedline.tree.dtype_names import Array

ALIGNMENT = 64
DEFAULT_BATCH_CAPACITY = 8


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def add_headroom(size: int) -> int:
    """An extra eighth lets padded batches of slightly different widths share a buffer."""
    return size + size // 8


def lease_buffer(buffer: Any) -> Array:
    """Return an array over `buffer` that every view derived from it references.

    A weak reference to the array is therefore alive for as long as the memory is in use.
    """
    return np.frombuffer(memoryview(buffer), np.uint8)


class Allocator:
    """Allocates new memory for every request. Subclasses reuse buffers."""

    def allocate_bytes(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def begin_batch(self) -> None:
        """Mark the start of a new batch: subsequent allocations belong to it."""

    def allocate_array(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE_BUFFER_BYTES:
            return np.empty(shape, STORAGE_DTYPES[dtype])
        return np.ndarray(shape, STORAGE_DTYPES[dtype], self.allocate_bytes(size))

    def join_buffers(self, buffers: Sequence[Any], size: int) -> Any:
        """Concatenate the contiguous `buffers`, which total `size` bytes, into one writable buffer."""
        if size < max(16 * LARGE_BUFFER_BYTES, 8192 * len(buffers)):
            return bytearray().join(buffers)
        return np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers], out=self.allocate_bytes(size))


DEFAULT_ALLOCATOR = Allocator()


class BufferPool(Allocator):
    """Reuses the buffers of the last `batch_capacity` batches, each as soon as it is unreferenced. Thread-safe."""

    def __init__(self, batch_capacity: int = DEFAULT_BATCH_CAPACITY) -> None:
        self.batch_capacity = batch_capacity
        self._lock = threading.Lock()
        self._batches: collections.deque[list[tuple[Array, weakref.ref[Array]]]]
        self._batches = collections.deque([[]], maxlen=batch_capacity)

    def begin_batch(self) -> None:
        if self._batches[0]:
            with self._lock:
                self._batches.appendleft([])

    def allocate_bytes(self, size: int) -> Array:
        with self._lock:
            buffer = self._pop_free_buffer(size)
        if buffer is None:
            buffer = np.empty(add_headroom(size) + ALIGNMENT, np.uint8)
            buffer = buffer[-buffer.ctypes.data % ALIGNMENT :]
        lease = lease_buffer(buffer[:size])
        with self._lock:
            self._batches[0].append((buffer, weakref.ref(lease)))
        return lease

    def _pop_free_buffer(self, size: int) -> Array | None:
        for batch in self._batches:
            for index, (buffer, lease_ref) in enumerate(batch):
                if lease_ref() is None and size <= len(buffer) <= 2 * size:
                    del batch[index]
                    return buffer
        return None

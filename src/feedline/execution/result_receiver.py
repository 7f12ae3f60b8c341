"""The parent's end of the shared memory."""

import errno
import os
import pickle
import socket
import weakref
from typing import NamedTuple

import numpy as np
from torch import Tensor

from feedline.batch.allocators import lease_buffer
from feedline.batch.flat import FlatLayout
from feedline.batch.pinnable import is_pinned, mark_pinnable
from feedline.execution.shared_memory import LOCATION_FORMAT, map_descriptor
from feedline.tree.arrays import LARGE_BUFFER_BYTES, STORAGE_DTYPES, from_storage_array
from feedline.tree.dtype_names import Array

# Past these counts, results are copied out, so that a user who keeps them all does not run out of mappings.
_MAX_LEASES_PER_WORKER = 8
_MAX_LEASES_PER_PROCESS = 4096


class ResultLocation(NamedTuple):
    slot_index: int
    pickle_start: int
    pickle_end: int


class _SlotLease:
    """Tracks whether the parent can still read a slot."""

    def __init__(self, memory: Array) -> None:
        self.reference = weakref.ref(memory)
        self.is_reusable = True
        _live_leases[self] = memory


_live_leases: weakref.WeakValueDictionary[_SlotLease, Array] = weakref.WeakValueDictionary()


def _retire_leases() -> None:
    """A forked child may go on reading a batch after its parent has dropped it."""
    for lease in list(_live_leases):
        lease.is_reusable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_leases)


class ResultReceiver:
    def __init__(self, channel: socket.socket, inherited_slots: list[Array], shares_memory: bool) -> None:
        self._channel, self._shares_memory = channel, shares_memory
        self._slots = dict(enumerate(inherited_slots))
        self._leases: dict[int, _SlotLease] = {}

    def take_released_slots(self) -> list[tuple[int, bool]]:
        """Return the index of each slot that is no longer referenced, and whether it may be written again."""
        indices = [index for index, lease in self._leases.items() if lease.reference() is None]
        released = [(index, self._leases.pop(index).is_reusable) for index in indices]
        for index, is_reusable in released:
            if not is_reusable:
                del self._slots[index]
        return released

    def get_unused_slots(self) -> list[Array]:
        """Return the slots that a later worker may inherit, once this one has exited."""
        busy = {
            index for index, lease in self._leases.items() if lease.reference() is not None or not lease.is_reusable
        }
        unused = [memory for index, memory in self._slots.items() if index not in busy and self._shares_memory]
        return [memory for memory in unused if not is_pinned(memory)]  # a driver may hide those from a forked child

    def receive_location(self) -> ResultLocation:
        """Raise `BlockingIOError` if no result is ready, and `EOFError` if the worker has exited."""
        if not self._shares_memory:
            return self._receive_copy()
        message, descriptors, flags, _ = socket.recv_fds(self._channel, LOCATION_FORMAT.size, 1)
        if not message:
            raise EOFError
        location = ResultLocation(*LOCATION_FORMAT.unpack(message))
        if flags & socket.MSG_CTRUNC:
            raise _create_descriptor_limit_error()
        for descriptor in descriptors:
            try:
                self._slots[location.slot_index] = mark_pinnable(map_descriptor(descriptor))
            except RuntimeError as error:  # torch opens the file again, and reports no errno
                try:
                    os.close(os.dup(descriptor))
                except OSError:
                    raise _create_descriptor_limit_error() from error
                raise
            finally:
                os.close(descriptor)
        return location

    def _receive_copy(self) -> ResultLocation:
        self._channel.recv(1, socket.MSG_PEEK)
        self._channel.setblocking(True)
        try:
            location = ResultLocation(*LOCATION_FORMAT.unpack(self._receive_bytes(LOCATION_FORMAT.size).data))
            self._slots[location.slot_index] = self._receive_bytes(location.pickle_end)
        finally:
            self._channel.setblocking(False)
        return location

    def _receive_bytes(self, size: int) -> Array:
        buffer, offset = np.empty(size, np.uint8), 0
        while offset < size:
            if not (count := self._channel.recv_into(buffer.data[offset:])):
                raise EOFError
            offset += count
        return buffer

    def discard_result(self, location: ResultLocation) -> None:
        self._lease_slot(location.slot_index)

    def _lease_slot(self, index: int) -> Array:
        memory = lease_buffer(self._slots[index])
        self._leases[index] = _SlotLease(memory)
        return memory

    def read_result(self, location: ResultLocation) -> tuple[bytes, list[Tensor]]:
        """Return the arguments of `serialization.join_tensors`."""
        may_lease = len(self._leases) < _MAX_LEASES_PER_WORKER and len(_live_leases) < _MAX_LEASES_PER_PROCESS
        memory = self._lease_slot(location.slot_index)
        data, placements, specs, flat_start = pickle.loads(memory[location.pickle_start : location.pickle_end].data)
        flat_arrays = iter(FlatLayout(specs).unpack_arrays(memory[flat_start : location.pickle_start]))
        tensors = []
        for placement in placements:
            if placement is None:
                array, dtype = next(flat_arrays)
            else:
                offset, dtype, shape = placement
                array = np.ndarray(shape, STORAGE_DTYPES[dtype], memory, offset)
            # A small leaf is copied, so that keeping the labels does not keep the images.
            array = array if may_lease and array.nbytes >= LARGE_BUFFER_BYTES else array.copy()
            tensors.append(from_storage_array(array, dtype, retain=True))
        return data, tensors


def _create_descriptor_limit_error() -> OSError:
    return OSError(
        errno.EMFILE,
        "Too many open files: this process has reached its file descriptor limit, so it cannot receive "
        "a worker's shared memory; close files, or raise the limit with `ulimit -n`",
    )

"""A device on the CPU whose copies read their source as late as CUDA's may, and which checks how it is called."""

import threading
from ctypes import memmove as write_memory
from ctypes import string_at as read_memory

import torch

from feedline.batch.accelerators import CopyEngine


class LateEvent:
    def __init__(self, engine):
        self.engine, self.copy_count = engine, len(engine.copies)

    def query(self):
        self.engine.note_call()
        return self.engine.finished_count >= self.copy_count

    def synchronize(self):
        self.engine.finish_copies(self.copy_count)


class LateStream:
    def __init__(self, engine):
        self.engine, self.awaited_streams = engine, []

    def wait_event(self, event):
        """The kernels that follow run at once on the CPU, so the copy must too. The host does not learn of it."""
        self.engine.run_copies(event.copy_count)

    def wait_stream(self, stream):
        self.awaited_streams.append(stream)


class LateCopyEngine(CopyEngine):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.copies, self.copied_bytes, self.finished_count, self.pinned_sizes, self.pin_count = [], 0, 0, {}, 0
        self.stream, self.thread_ids, self.faults = LateStream(self), set(), []

    def note_call(self):
        self.thread_ids.add(threading.get_ident())

    def pin_memory(self, address, size):
        self.note_call()
        if any(address < start + length and start < address + size for start, length in self.pinned_sizes.items()):
            self.faults.append("pinned twice")
        self.pinned_sizes[address], self.pin_count = size, self.pin_count + 1
        return True

    def unpin_memory(self, address):
        self.note_call()
        size = self.pinned_sizes.pop(address)
        if any(0 <= copy["address"] - address < size for copy in self.copies[self.finished_count :]):
            self.faults.append("unpinned during a copy")

    def start_copy(self, tensor):
        """Like a DMA engine, this keeps only the address of its source."""
        self.note_call()
        address, size = tensor.data_ptr(), tensor.nbytes
        if not any(0 <= address - start <= length - size for start, length in self.pinned_sizes.items()):
            self.faults.append("copied from pageable memory")
        result = torch.empty_like(tensor)
        result.untyped_storage().fill_(0xAB)
        self.copies.append({"address": address, "expected": read_memory(address, size), "target": result})
        self.copied_bytes += size
        return result

    def run_copies(self, count):
        for copy in self.copies[self.finished_count : count]:
            content = read_memory(copy["address"], len(copy["expected"]))
            if content != copy["expected"]:
                self.faults.append("the source changed before the host knew that its copy was complete")
            if (target := copy.pop("target", None)) is not None:
                write_memory(target.data_ptr(), content, len(content))

    def finish_copies(self, count):
        self.note_call()
        self.run_copies(count)
        self.finished_count = max(self.finished_count, count)

    def record_event(self):
        return LateEvent(self)

    def get_current_stream(self):
        return self.stream

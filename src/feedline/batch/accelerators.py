"""Every call that the loader makes to an accelerator's runtime.

Only the thread that iterates the loader makes them, inside `next`. So none can fall inside that thread's capture of
a CUDA graph, which a call from any other thread could invalidate.
"""

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_PORTABLE_REGISTRATION = 1  # cudaHostRegisterPortable: pinned for every GPU


class CopyEngine:
    """Copies to a device without streams, where a copy is complete when it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pin_memory(self, address: int, size: int) -> bool:
        """Let the device read this host memory directly. Return whether `unpin_memory` must follow."""
        return False

    def unpin_memory(self, address: int) -> None:
        """Undo `pin_memory`."""

    def is_capturing(self) -> bool:
        """Whether this thread is capturing a graph."""
        return False

    def use_copy_stream(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def wait_for_current_stream(self) -> None:
        """Make the copy stream's later events follow the current stream's work so far."""

    def start_copy(self, tensor: Tensor) -> Tensor:
        """`tensor` must stay unchanged until the next event completes."""
        return tensor.to(self.device, copy=True)

    def record_event(self) -> Any:
        """Return an object with `query` and `synchronize` for the copies so far, or None if they are complete."""
        return None

    def get_current_stream(self) -> Any:
        """Return an object with `wait_event` and `wait_stream`, or None."""
        return None

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        """Keep the memory of `tensor` from reuse until the work that `stream` has when it is freed completes."""


class _StreamEngine(CopyEngine):
    def __init__(self, device: torch.device) -> None:
        self.device, self._copy_stream = device, torch.Stream(device)

    def use_copy_stream(self) -> AbstractContextManager[Any]:
        stream = self._copy_stream  # as a context manager, it holds the previous stream, so threads cannot share it
        return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)

    def wait_for_current_stream(self) -> None:
        self._copy_stream.wait_stream(self.get_current_stream())

    def start_copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def record_event(self) -> Any:
        return self._copy_stream.record_event()

    def get_current_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device.index)

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        tensor.record_stream(stream)


class _CudaEngine(_StreamEngine):
    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def pin_memory(self, address: int, size: int) -> bool:
        with torch.cuda.device(self.device):  # it would otherwise create a context on GPU 0
            if not int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE_REGISTRATION)):
                return True
            # Copies still work, more slowly. The failure stays pending until a launch reports it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self.device)
            return False

    def unpin_memory(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)


def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def has_streams(device: torch.device) -> bool:
    return is_accelerator(device) and device.type != "mps"


@functools.cache
def get_copy_engine(device: torch.device) -> CopyEngine:
    """One for each device: the allocator keeps a pool for every stream, so a stream for each epoch would leak."""
    engine_type = CopyEngine if not has_streams(device) else _CudaEngine if device.type == "cuda" else _StreamEngine
    return engine_type(device)


def supports_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type != "mps" or dtype not in (torch.float64, torch.complex128)


def get_free_bytes(device: torch.device) -> int | None:
    """Return the memory that torch can still allocate on `device`, if that is known."""
    if not has_streams(device):
        return None
    cached_bytes = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached_bytes


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy on the current stream, without waiting for its earlier work. Torch retains the pinned copy meanwhile."""
    if not has_streams(device):
        return tensor.to(device)
    with torch.accelerator.device_index(device.index):
        return tensor.pin_memory().to(device, non_blocking=True)

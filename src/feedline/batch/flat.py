"""The flat layout: many tensors in one aligned byte buffer, so that one copy transfers all of them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from feedline.batch.allocators import align_size
from feedline.batch.splitting import split_rows, view_as_shape
from feedline.tree.arrays import STORAGE_DTYPES, from_storage_array
from feedline.tree.dtype_names import Array

TensorSpec = tuple[torch.dtype, Sequence[int]]


class _Segment(NamedTuple):
    dtype: torch.dtype
    start: int
    stop: int
    tensor_indices: list[int]
    element_counts: list[int]


class FlatLayout:
    """Tensors of one dtype are concatenated in an aligned segment. Segments are in order of first appearance."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = list(specs)
        indices_by_dtype: dict[torch.dtype, list[int]] = {}
        for index, (dtype, _) in enumerate(self.specs):
            indices_by_dtype.setdefault(dtype, []).append(index)
        self.size = 0
        self._segments = []
        for dtype, tensor_indices in indices_by_dtype.items():
            element_counts = [math.prod(self.specs[index][1]) for index in tensor_indices]
            stop = self.size + sum(element_counts) * dtype.itemsize
            self._segments.append(_Segment(dtype, self.size, stop, tensor_indices, element_counts))
            self.size = align_size(stop)

    @classmethod
    def from_tensors(cls, tensors: Iterable[Tensor]) -> Self:
        return cls([(tensor.dtype, tensor.shape) for tensor in tensors])

    def pack_tensors(self, tensors: Sequence[Tensor], buffer: Tensor) -> Tensor:
        """Copy `tensors` into a `uint8` buffer of at least `size` bytes on their device, and return it."""
        with torch.no_grad():
            for segment in self._segments:
                if segment.stop > segment.start:
                    flat_tensors = [tensors[index].ravel() for index in segment.tensor_indices]
                    torch.cat(flat_tensors, out=buffer[segment.start : segment.stop].view(segment.dtype))
                if segment.stop != align_size(segment.stop):  # do not leak uninitialized memory
                    buffer[segment.stop : align_size(segment.stop)].zero_()
        return buffer

    def unpack_tensors(self, buffer: Tensor) -> list[Tensor]:
        """Return the tensors, each with its own storage object. On the host they alias the memory of `buffer`."""
        if not buffer.is_cpu:
            return self.unpack_copies(buffer)
        return list(itertools.starmap(from_storage_array, self.unpack_arrays(buffer.numpy())))

    def unpack_arrays(self, buffer: Array) -> list[tuple[Array, torch.dtype]]:
        """Return, for each tensor, a view of `buffer` in its storage dtype, and its torch dtype."""
        arrays: list[Any] = [None] * len(self.specs)
        for dtype, start, _, tensor_indices, element_counts in self._segments:
            storage_dtype = STORAGE_DTYPES[dtype]
            for index, element_count in zip(tensor_indices, element_counts):
                arrays[index] = np.ndarray(self.specs[index][1], storage_dtype, buffer, start), dtype
                start += element_count * storage_dtype.itemsize
        return arrays

    def unpack_copies(self, buffer: Tensor) -> list[Tensor]:
        """Return the tensors as separate allocations, which the CUDA caching allocator can track individually."""
        tensors = [buffer] * len(self.specs)
        for segment in self._segments:
            flat_tensors = split_rows(buffer[segment.start : segment.stop].view(segment.dtype), segment.element_counts)
            for index, flat_tensor in zip(segment.tensor_indices, flat_tensors):
                tensors[index] = view_as_shape(flat_tensor, self.specs[index][1])
        return tensors

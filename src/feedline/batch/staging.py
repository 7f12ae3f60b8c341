"""The host's side of a transfer: gather batches into a block, which takes few copies."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.batch.allocators import Allocator
from feedline.batch.casting import BatchCast
from feedline.batch.device_conversion import DeviceConversion
from feedline.batch.groups import MAX_GROUP_BYTES, BatchGroup
from feedline.batch.pinnable import Region, find_region
from feedline.batch.transfer import TRANSFER_REGISTRY, is_host_tensor, is_movable
from feedline.tree.arrays import LARGE_BUFFER_BYTES, to_storage_array
from feedline.tree.traversal import TreeMapper

# In a group of this many batches, one tensor of this size has a copy of its own, which spares the host one.
_MIN_DIRECT_GROUP_COUNT, _MIN_DIRECT_GROUP_BYTES = 32, 1 << 20
_MIN_BUFFER_BYTES = 1 << 16


class StagedBatch(NamedTuple):
    """A batch, or the batches of a group. `tree` still has the host's tensors, but only as keys."""

    tree: Any
    group: BatchGroup | None
    # By the id of a tensor in `tree`: whether it has a copy of its own, and its index among those or the others.
    indices: dict[int, tuple[bool, int]]
    # Whether a leaf was moved by its own `to` method.
    has_movable_leaves: bool


@dataclasses.dataclass
class HostBlock:
    batches: list[StagedBatch] = dataclasses.field(default_factory=list)
    # Everything but the batch of each of the loader's items.
    item_tails: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    # The tensors to copy. With `small_tensors`, the last is their bytes, end to end.
    sources: list[Tensor] = dataclasses.field(default_factory=list)
    # The pinnable region of each source, and the address at which the source ends.
    extents: list[tuple[Region, int]] = dataclasses.field(default_factory=list)
    # The size in bytes, the dtype and the shape of each.
    small_tensors: list[tuple[int, torch.dtype, tuple[int, ...]]] = dataclasses.field(default_factory=list)
    # Keeps the ids in `indices` from reuse, since a container may create its tensors anew on each access.
    host_tensors: list[Tensor] = dataclasses.field(default_factory=list)
    has_conversions: bool = False


class BlockBuilder:
    """A batch's values are copied as it is added, because user code may reuse its own tensors for the next."""

    def __init__(
        self,
        pool: Allocator,
        max_batch_count: int,
        cast: BatchCast | None,
        move_leaf: Callable[[Any], Any],
        owns_batches: bool,
    ) -> None:
        """Only with `owns_batches`, which no user code can refer to, is a large tensor copied from where it is."""
        self._move_leaf, self._owns_batches = move_leaf, owns_batches
        self._pool, self._max_batch_count, self._cast = pool, max_batch_count, cast
        self._buffer_size = 0
        self._reset_block()

    def _reset_block(self) -> None:
        self.batch_count, self.is_full = 0, False
        self._block, self._byte_count = HostBlock(), 0
        self._buffer, self._buffer_offset = memoryview(b""), 0
        self._indices: dict[int, tuple[bool, int]] = {}

    def add_batch(self, batch: Any, item_tails: list[tuple[Any, ...]]) -> None:
        """`batch` may be a `BatchGroup`, with a tail for each of its batches."""
        tree, group = (batch.batch, batch) if type(batch) is BatchGroup else (batch, None)
        if self._cast is not None:
            tree = self._cast.cast_unsupported(tree)
        self._indices, self._has_movable_leaves, self._group_count = {}, False, len(item_tails)
        self._max_small_size = LARGE_BUFFER_BYTES * len(item_tails)
        if len(item_tails) >= _MIN_DIRECT_GROUP_COUNT:
            self._max_small_size = _MIN_DIRECT_GROUP_BYTES
        tree = TreeMapper(self._stage_leaf, TRANSFER_REGISTRY, (), self._note_conversion)(tree, "batch")
        self._block.batches.append(StagedBatch(tree, group, self._indices, self._has_movable_leaves))
        self._block.item_tails += item_tails
        self.batch_count += len(item_tails)
        if self.batch_count >= self._max_batch_count or self._byte_count + self._buffer_offset >= MAX_GROUP_BYTES:
            self.is_full = True

    def _note_conversion(self, node: Any) -> bool:
        self._block.has_conversions |= type(node) is DeviceConversion
        return False

    def _stage_leaf(self, leaf: Any) -> Any:
        if type(leaf) is not Tensor:
            return self._stage_other_leaf(leaf)
        try:  # the fastest test of a plain tensor
            array = leaf.numpy()
        except (TypeError, RuntimeError):
            if not is_host_tensor(leaf):
                return self._stage_other_leaf(leaf)
            array = to_storage_array(leaf)[0]
        block, size = self._block, array.nbytes
        if id(leaf) in self._indices:
            return leaf
        block.host_tensors.append(leaf)
        is_strided = not array.flags.c_contiguous
        if size >= self._max_small_size or (is_strided and _has_channels_last(leaf)):
            self._indices[id(leaf)], self._max_small_size = (
                (True, len(block.sources)),
                LARGE_BUFFER_BYTES * self._group_count,
            )
            self._byte_count += size
            self.is_full |= size >= self._max_small_size
            self._add_source(leaf, self._owns_batches)
            return leaf
        self._indices[id(leaf)] = False, len(block.small_tensors)
        block.small_tensors.append((size, leaf.dtype, array.shape))
        if size:
            start, stop = self._buffer_offset, self._buffer_offset + size
            if stop > len(self._buffer):
                self._grow_buffer(stop)
            self._buffer[start:stop], self._buffer_offset = (array.copy() if is_strided else array).data.cast("B"), stop
        return leaf

    def _stage_other_leaf(self, leaf: Any) -> Any:
        if is_movable(leaf):
            self._has_movable_leaves = True
            return self._move_leaf(leaf)
        return leaf.copy() if isinstance(leaf, np.ndarray) and not self._owns_batches else leaf

    def _grow_buffer(self, size: int) -> None:
        if size > self._buffer_size:
            self._buffer_size = max(size, min(2 * size, MAX_GROUP_BYTES), _MIN_BUFFER_BYTES)
        earlier, self._buffer = self._buffer[: self._buffer_offset], self._pool.allocate_bytes(self._buffer_size).data
        self._buffer[: len(earlier)] = earlier

    def _add_source(self, tensor: Tensor, is_owned: bool) -> None:
        is_raw = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        region = find_region(tensor.data_ptr()) if is_raw and is_owned else None
        if region is None:
            strides = tensor.stride() if is_raw else torch.empty_like(tensor, device="meta").stride()
            memory = self._pool.allocate_bytes(tensor.nbytes)
            tensor = torch.from_numpy(memory).view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
            region = find_region(memory.ctypes.data)
        assert region is not None
        self._block.sources.append(tensor)
        self._block.extents.append((region, tensor.data_ptr() + tensor.nbytes))

    def take_block(self) -> HostBlock:
        block = self._block
        if block.small_tensors:
            if not self._buffer_offset:
                self._grow_buffer(1)
            self._add_source(torch.from_numpy(np.asarray(self._buffer)[: max(self._buffer_offset, 1)]), True)
        self._reset_block()
        return block


def _has_channels_last(tensor: Tensor) -> bool:
    """That format decides which kernels a model runs, so it is kept. Any other small tensor becomes contiguous."""
    return tensor.is_contiguous(memory_format=torch.channels_last) or tensor.is_contiguous(
        memory_format=torch.channels_last_3d
    )

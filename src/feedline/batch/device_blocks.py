"""The device's side of a transfer: copy a block on a side stream, and unpack it on the stream that uses it."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feedline.batch import transfer
from feedline.batch.accelerators import CopyEngine
from feedline.batch.casting import BatchCast
from feedline.batch.device_cleanup import create_cleanup, run_postponed_cleanups
from feedline.batch.device_conversion import apply_conversions
from feedline.batch.groups import split_batches
from feedline.batch.pinnable import pin_regions
from feedline.batch.splitting import split_rows, view_as_shape
from feedline.batch.staging import HostBlock
from feedline.tree.traversal import TreeMapper

# Beyond this, the bus is the bottleneck, and more copies in its queue would only hold more pinned memory.
_MAX_RUNNING_BLOCK_COUNT = 3


class DeviceBlock(NamedTuple):
    host_block: HostBlock
    copies: list[Tensor]
    event: Any


class BlockCopier:
    def __init__(self, engine: CopyEngine) -> None:
        self.engine = engine
        # Torch does not know this pinned memory, so these references keep it from reuse until the copy has read it.
        self._running: collections.deque[tuple[Any, list[Tensor]]] = collections.deque()

    def start_block(self, block: HostBlock) -> DeviceBlock:
        engine = self.engine
        self.release_sources(_MAX_RUNNING_BLOCK_COUNT - 1)
        run_postponed_cleanups()
        pin_regions(engine, block.extents)
        try:
            with engine.use_copy_stream(), torch.inference_mode(False):
                copies = list(map(engine.start_copy, block.sources))
        finally:
            if (event := engine.record_event()) is not None:
                self._running.append((event, block.sources))
        return DeviceBlock(block, copies, event)

    def release_sources(self, max_running_count: int) -> None:
        running = self._running
        while running and (len(running) > max_running_count or running[0][0].query()):
            running[0][0].synchronize()
            running.popleft()

    def create_closer(self) -> Callable[[], None]:
        return create_cleanup(self.engine, functools.partial(self.release_sources, 0))

    # The mode of one step must not decide the tensors of later ones.
    @torch.inference_mode(False)
    def unpack_block(self, block: DeviceBlock, stream: Any, cast: BatchCast | None) -> Iterator[Any]:
        """Return the batches, which are safe on `stream`, the current one.

        Small tensors are allocated on it. Recording a stream for each would cost an event when it is freed.
        """
        if block.event is not None:
            stream.wait_event(block.event)
            for copy in block.copies:
                self.engine.record_stream(copy, stream)
        host_block = block.host_block
        copies = _split_small_tensors(host_block.small_tensors, block.copies), block.copies
        indices: dict[int, tuple[bool, int]] = {}

        def replace_leaf(leaf: Any) -> Any:
            if (entry := indices.get(id(leaf))) is not None:
                return copies[entry[0]][entry[1]]
            # A container may create its tensors anew on each access.
            return transfer.move_leaf(leaf, self.engine.device) if type(leaf) is Tensor else leaf

        replace_leaves = TreeMapper(replace_leaf, transfer.TRANSFER_REGISTRY)
        parts: list[Iterable[Any]] = []
        for tree, group, indices, has_movable_leaves in host_block.batches:  # noqa: B007
            if has_movable_leaves and stream is not None:
                transfer.record_stream(tree, stream)
            tree = replace_leaves(tree, "batch")
            tree = apply_conversions(tree) if host_block.has_conversions else tree
            if group is None:
                parts.append([tree if cast is None else cast(tree)])
            elif cast is not None and group.has_uneven_rows:  # its fields exist only after the split
                parts.append(list(map(cast, split_batches(tree, group.row_counts))))
            else:
                parts.append(split_batches(tree if cast is None else cast(tree), group.row_counts))
        return follow_current_stream(itertools.chain.from_iterable(parts), self.engine, stream)


def _split_small_tensors(specs: list[tuple[int, torch.dtype, tuple[int, ...]]], copies: list[Tensor]) -> list[Tensor]:
    if not specs:
        return []
    sizes = [size for size, _, _ in specs]
    parts = split_rows(copies[-1][: sum(sizes)], sizes)
    return [view_as_shape(part.view(dtype), shape) for part, (_, dtype, shape) in zip(parts, specs)]


def move_other_leaf(engine: CopyEngine, leaf: Any) -> Any:
    """Move a leaf that no block can hold, by its own `to` method."""
    if isinstance(leaf, Tensor) and not leaf.is_cpu:  # the current stream may still be computing it
        engine.wait_for_current_stream()
    with engine.use_copy_stream():
        return transfer.move_leaf(leaf, engine.device)


def follow_current_stream(batches: Iterator[Any], engine: CopyEngine, stream: Any) -> Iterator[Any]:
    """Make each of `batches`, which are safe on `stream`, safe on the stream that is current when it is taken."""

    def adapt_batch(batch: Any) -> Any:
        if (current_stream := get_current_stream()) != stream:
            current_stream.wait_stream(stream)
            transfer.record_stream(batch, current_stream)
        return batch

    get_current_stream = engine.get_current_stream
    return batches if stream is None else map(adapt_batch, batches)

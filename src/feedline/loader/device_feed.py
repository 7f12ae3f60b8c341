"""Deliver batches on a device, with the following blocks already on their way."""

import collections
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from feedline.batch.accelerators import CopyEngine
from feedline.batch.casting import BatchCast
from feedline.batch.device_blocks import BlockCopier, DeviceBlock
from feedline.batch.staging import HostBlock
from feedline.execution.failure import Failure
from feedline.loader.block_sources import BlockSource
from feedline.loader.stats import LoaderStats

# The blocks on the device, beyond the one in use.
_MAX_QUEUED_BLOCK_COUNT = 2


def feed_device(
    create_source: Callable[[], BlockSource], engine: CopyEngine, cast: BatchCast | None, stats: LoaderStats
) -> Iterator[tuple[Any, ...]]:
    """Yield the source's items, each with a batch that is safe on the stream that is current at that moment."""
    source, copier = create_source(), BlockCopier(engine)
    close_copier = copier.create_closer()
    queued: collections.deque[DeviceBlock] = collections.deque()
    ready_count, last_result = 0, None

    def start_blocks() -> None:
        nonlocal ready_count, last_result
        while last_result is None and len(queued) < _MAX_QUEUED_BLOCK_COUNT:
            if type(block := source.get_block(ready_count)) is not HostBlock:
                last_result = block
                return
            started = perf_counter()
            queued.append(copier.start_block(block))
            ready_count += len(block.item_tails)
            stats.transfer_seconds += perf_counter() - started

    try:
        start_blocks()
        while queued:
            started, block, stream = perf_counter(), queued.popleft(), engine.get_current_stream()
            batches, item_tails = copier.unpack_block(block, stream, cast), block.host_block.item_tails
            del block
            copier.release_sources(_MAX_QUEUED_BLOCK_COUNT + 1)
            source.release_block()
            stats.transfer_seconds += perf_counter() - started
            for tail in item_tails:
                start_blocks()
                ready_count -= 1
                yield next(batches), *tail
            del batches
            start_blocks()
        if type(last_result) is Failure:
            raise last_result.take_error()
    finally:
        source.close()
        close_copier()

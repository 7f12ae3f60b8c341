"""Choose how a loader's batches reach their device, and `CudaFetcher`, which does it for any iterator."""

import concurrent.futures
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Self

import torch

from feedline.batch import accelerators, transfer
from feedline.batch.allocators import Allocator
from feedline.batch.device_blocks import move_other_leaf
from feedline.batch.pinnable import PinnablePool
from feedline.batch.staging import BlockBuilder
from feedline.execution.background import END, read_ahead
from feedline.loader.block_sources import BlockSource, InlineBlockSource, ThreadBlockSource
from feedline.loader.device_feed import feed_device
from feedline.loader.stats import LoaderStats
from feedline.loader.transfer_plan import TransferPlan

# The batches that are read beyond the one in use, where no block gathers more.
_READ_AHEAD_COUNT = 2
_THREAD_BLOCK_COUNT = 3
_THREAD_BLOCK_BATCH_COUNT, _INLINE_BLOCK_BATCH_COUNT = 64, 32


def transfer_batches(
    items: Iterator[Any], plan: TransferPlan, pool: Allocator, stats: LoaderStats, cleanup: contextlib.ExitStack
) -> Iterator[Any]:
    """Move, cast or pin the batch in each of a loader's `items`."""
    device, cast = plan.device, plan.cast
    if device is not None and plan.has_device:
        engine = accelerators.get_copy_engine(device)

        def create_source() -> BlockSource:
            batch_count = (
                _THREAD_BLOCK_BATCH_COUNT
                if plan.reads_on_thread
                else _INLINE_BLOCK_BATCH_COUNT
                if plan.is_predictable
                else 1
            )
            builder = BlockBuilder(
                pool, batch_count, cast, functools.partial(move_other_leaf, engine), plan.owns_batches
            )
            if plan.reads_on_thread:
                return ThreadBlockSource(items, builder, _THREAD_BLOCK_COUNT)
            return InlineBlockSource(items, builder, batch_count + _READ_AHEAD_COUNT * plan.reads_ahead)

        feed: Any = feed_device(create_source, engine, cast, stats)
        return cleanup.enter_context(contextlib.closing(feed))  # type: ignore[no-any-return]
    if device is not None:
        items = _map_batches(functools.partial(transfer.to_device, device=device), items)
    if cast is not None:
        items = _map_batches(cast, items)
    return _pin_batches(items, stats, cleanup) if plan.pin_memory and _can_pin_memory() else items


def _map_batches(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    return map(lambda item: (function(item[0]), *item[1:]), items)  # noqa: C417  # a generator would keep the item


def _pin_batches(items: Iterator[Any], stats: LoaderStats, cleanup: contextlib.ExitStack) -> Iterator[Any]:
    def pin_item(item: tuple[Any, ...]) -> tuple[Any, ...]:
        started, batch = perf_counter(), transfer.pin_tree(item[0])
        stats.transfer_seconds += perf_counter() - started
        return batch, *item[1:]

    # A new thread starts on GPU 0, where pinning would create a context.
    device_index = torch.accelerator.current_device_index()
    executor = concurrent.futures.ThreadPoolExecutor(
        1, "feedline-pin", torch.accelerator.set_device_index, (device_index,)
    )
    cleanup.callback(executor.shutdown, cancel_futures=True)
    futures = map(executor.submit, itertools.repeat(pin_item), items)
    return map(
        concurrent.futures.Future.result, read_ahead(futures, _READ_AHEAD_COUNT, concurrent.futures.Future.cancel)
    )


def _can_pin_memory() -> bool:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or not accelerators.has_streams(accelerator):
        warnings.warn("pin_memory has no effect, because no available accelerator uses pinned memory", stacklevel=2)
        return False
    return True


def _read_on_device(source: Iterable[Any], device: torch.device) -> Iterator[tuple[Any]]:
    if accelerators.has_streams(device):  # a new thread starts on GPU 0, where the source might create a context
        torch.accelerator.set_device_index(device.index)
    yield from zip(source)


class CudaFetcher:
    """An iterator over the batches of `iterator`, which a thread reads ahead for their copy to `device`.

    `sleep` is accepted for DI-engine's callers. Nothing polls, so it has no effect.
    """

    def __init__(
        self, iterator: Iterable[Any], device: transfer.Device, queue_size: int = 4, sleep: float = 0.1
    ) -> None:
        if queue_size < 1:
            raise ValueError(f"queue_size must be at least 1, found {queue_size}")
        source = iterator if isinstance(iterator, Iterable) else iter(iterator.__next__, END)
        device = transfer.resolve_device(device)
        engine = accelerators.get_copy_engine(device)
        builder = BlockBuilder(PinnablePool(), 1, None, functools.partial(move_other_leaf, engine), owns_batches=False)
        items = _read_on_device(source, device)
        self._start_source = functools.cache(lambda: ThreadBlockSource(items, builder, queue_size))
        self._items: Any = feed_device(self._start_source, engine, None, LoaderStats())

    def run(self) -> None:
        """Start reading now, and not at the first `next`."""
        self._start_source()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._items)[0]

    def close(self) -> None:
        self._items.close()
        if self._start_source.cache_info().currsize:
            self._start_source().close()

    def __enter__(self) -> Self:
        self.run()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""Read a loader's items into host blocks, on a helper thread or between the caller's steps."""

import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Protocol

from feedline.batch.groups import BatchGroup
from feedline.batch.staging import BlockBuilder
from feedline.execution.background import END, BackgroundReader
from feedline.execution.failure import Failure

# A consumer that has nothing to do waits about this long for a block to fill.
_MAX_FILL_SECONDS = 0.02


class BlockSource(Protocol):
    def get_block(self, ready_count: int) -> Any:
        """Return a `HostBlock`, `END` or a `Failure`. While `ready_count` batches are left, it may be None."""

    def release_block(self) -> None:
        """Note that the caller has begun to use a block."""

    def close(self) -> None: ...


class _BlockReader:
    def __init__(self, items: Iterator[tuple[Any, ...]], builder: BlockBuilder) -> None:
        self._items, self._builder = items, builder
        # `END` or a `Failure`, which follows the batches before it.
        self._last_result: Any = None

    def _read_item(self) -> None:
        try:
            item = next(self._items)
            batch, tails = item[0], [item[1:]]
            if type(batch) is BatchGroup:  # it is also the batch of the following items
                tails += [each[1:] for each in itertools.islice(self._items, len(batch.row_counts) - 1)]
            self._builder.add_batch(batch, tails)
        except StopIteration:
            self._last_result = END
        except Exception as error:
            self._last_result = Failure(error)

    @property
    def _is_complete(self) -> bool:
        return self._last_result is not None or self._builder.is_full

    def _take_result(self) -> Any:
        if self._builder.batch_count:
            return self._builder.take_block()
        result, self._last_result = self._last_result, END
        return result

    def read_block(self) -> Any:
        deadline = perf_counter() + _MAX_FILL_SECONDS
        while not self._is_complete and not (self._builder.batch_count and perf_counter() > deadline):
            self._read_item()
        return self._take_result()


class InlineBlockSource(_BlockReader):
    """User code must run on the caller's thread. It runs for one or two batches a step, so workers never idle."""

    def __init__(self, items: Iterator[tuple[Any, ...]], builder: BlockBuilder, max_lead: int) -> None:
        super().__init__(items, builder)
        self._max_lead = max_lead

    def get_block(self, ready_count: int) -> Any:
        if not ready_count:
            return self.read_block()
        for _ in range(2):
            if not self._is_complete and ready_count + self._builder.batch_count < self._max_lead:
                self._read_item()
        return self._take_result() if self._is_complete else None

    def release_block(self) -> None:
        """The lead is bounded by `ready_count`."""

    def close(self) -> None:
        """No thread runs."""


class ThreadBlockSource:
    def __init__(self, items: Iterator[tuple[Any, ...]], builder: BlockBuilder, block_count: int) -> None:
        self._thread = BackgroundReader(iter(_BlockReader(items, builder).read_block, END))
        self.release_block, self.close = self._thread.request_item, self._thread.close
        for _ in range(block_count):
            self._thread.request_item()

    def get_block(self, ready_count: int) -> Any:
        results = self._thread.results
        return None if ready_count and results.empty() else results.get()

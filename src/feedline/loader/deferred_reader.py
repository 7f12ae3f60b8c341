"""Start the deferred columns of the batches ahead, with draws that follow from each sample's position."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.allocators import Allocator
from feedline.execution.background import read_ahead
from feedline.sampling.plan import IndexBlock
from feedline.sampling.shuffle import hash_indices
from feedline.sources.base import BatchReader
from feedline.sources.deferred import PendingBatch, find_deferred_columns
from feedline.tree.dtype_names import Array

# The batches that are started before the caller asks for them.
_READ_AHEAD_COUNT = 2
# A sampler's batch has a step for its position. Shifted by this, it leaves room for the batch's rows.
_STEP_SHIFT = 32


class DeferredReader:
    def __init__(self, reader: BatchReader, allocator: Allocator, draw_key: int, has_device: bool) -> None:
        self._reader, self._allocator, self._draw_key, self._has_device = reader, allocator, draw_key, has_device

    def start_batches(self, block: IndexBlock) -> Iterator[tuple[Any, PendingBatch]]:
        assert block.batch_offsets is not None
        shift = _STEP_SHIFT if block.epoch_size is None else 0

        def start_batch(batch: Any, position: int, offsets: tuple[int, int]) -> tuple[Any, PendingBatch]:
            positions = np.arange(offsets[1] - offsets[0], dtype=np.uint64) + (position << shift)
            return self._start_batch(batch, block.indices[slice(*offsets)], hash_indices(positions, self._draw_key))

        batches = self._reader.read_batches(block.indices, block.batch_offsets)
        started = map(start_batch, batches, block.positions, itertools.pairwise(block.batch_offsets))
        return read_ahead(started, _READ_AHEAD_COUNT, lambda item: item[1].cancel_work())

    def restart_rows(self, pending: PendingBatch, rows: list[int]) -> tuple[Any, PendingBatch]:
        """Read only `rows` of a batch again, with the same draws. Other fields may be padded to the rows that go."""
        indices = pending.indices[rows]
        batch = next(self._reader.read_batches(indices, [0, len(rows)]))
        return self._start_batch(batch, indices, pending.draw_keys[rows])

    def _start_batch(self, batch: Any, indices: Array, draw_keys: Array) -> tuple[Any, PendingBatch]:
        return batch, PendingBatch(find_deferred_columns(batch), indices, self._allocator, draw_keys, self._has_device)

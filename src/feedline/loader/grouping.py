"""Read many small batches as one, where a device will pad and split them."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.allocators import Allocator
from feedline.batch.groups import MAX_GROUP_BATCH_COUNT, MAX_GROUP_BYTES, BatchGroup
from feedline.batch.spec import CollateSpec, Pad
from feedline.sampling.plan import IndexBlock
from feedline.sources.adapters import as_batch_source
from feedline.sources.base import BatchReader

_PROBE_ROW_COUNT = 4


def _replace_padding(spec: CollateSpec) -> CollateSpec:
    if isinstance(spec.collate_mode, Pad) and spec.is_explicit and not spec.children:
        return CollateSpec("ragged", is_explicit=True)
    children = {key: _replace_padding(child) for key, child in spec.children.items()}
    return CollateSpec(spec.collate_mode, spec.is_explicit, children)


class GroupReader:
    """Any error leaves its batches to be read one by one, which raises it again at the right step."""

    def __init__(self, dataset: Any, resolved_spec: CollateSpec, allocator: Allocator) -> None:
        self._spec, self._row_bytes = resolved_spec, 0
        self._reader: BatchReader | None = None
        with contextlib.suppress(Exception):
            self._reader = as_batch_source(dataset).create_reader(_replace_padding(resolved_spec), allocator)

    def _read_group(self, indices: Any, row_counts: list[int]) -> BatchGroup | None:
        with contextlib.suppress(Exception):
            assert self._reader is not None
            batch = next(self._reader.read_batches(np.asarray(indices), [0, len(indices)]))
            group = BatchGroup(batch, row_counts, self._spec)
            self._row_bytes = group.byte_count // len(indices) + 1
            return group
        return None

    def read_groups(self, block: IndexBlock) -> Iterator[tuple[IndexBlock, BatchGroup | None]]:
        """Yield consecutive parts of `block`, each with its group if it has one. Its indices must be valid."""
        offsets, probe = block.batch_offsets or [], block.indices[:_PROBE_ROW_COUNT]
        if self._reader is None or not (self._row_bytes or self._read_group(probe, [len(probe)])):
            self._reader = None
            yield block, None
            return
        row_counts, start = list(map(operator.sub, offsets[1:], offsets)), 0
        max_row_count = max(row_counts)
        while (remaining_count := len(row_counts) - start) > 0:
            max_count = min(MAX_GROUP_BYTES // (self._row_bytes * max_row_count), MAX_GROUP_BATCH_COUNT)
            if max_count < 2:
                yield block.slice_batches(start, len(row_counts)), None
                return
            stop = start + remaining_count // -(-remaining_count // max_count)  # groups of about equal size
            part = block.slice_batches(start, stop)
            yield part, self._read_group(part.indices, row_counts[start:stop])
            start = stop

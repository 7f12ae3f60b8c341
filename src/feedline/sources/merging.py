"""Read a batch whose samples are in several sources: one read for each source, then one merge for each field."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import Allocator
from feedline.batch.padding import encode_fill_value, get_padded_shape, is_plain_tensor
from feedline.batch.ragged import Ragged, create_ragged_from_lengths
from feedline.batch.spec import CollateSpec, Pad
from feedline.sampling.ranges import concatenate_ranges, group_positions
from feedline.sources.base import BatchReader, BatchSource, defers_columns
from feedline.sources.deferred import DeferredColumn
from feedline.sources.wrappers import is_mapped
from feedline.tree.arrays import from_storage_array, to_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError, raise_with_path


def create_merging_reader(
    sources: Sequence[BatchSource], spec: CollateSpec, allocator: Allocator
) -> BatchReader | None:
    """Return a reader of the concatenation of `sources`, or None unless they all read batches of one layout."""
    sources = [source for source in sources if len(source)]
    readers: list[Any] = [source.create_reader(spec, allocator) for source in sources]
    if not readers or None in readers:
        return None
    # Every rank would download the block of the first sample.
    indices = np.zeros(int(all(map(is_mapped, sources))), np.int64)
    layouts = [_get_layout(next(reader.read_batches(indices, [0, len(indices)])), spec) for reader in readers]
    if layouts.count(layouts[0]) < len(layouts):
        return None
    return _MergingReader(readers, np.cumsum([0, *map(len, sources)]), spec, allocator)


def _has_entry_per_sample(batch: Sequence[Any], spec: CollateSpec) -> bool:
    """Whether the list `batch` has an entry for each sample, and not for each field of a tuple."""
    return spec.collate_mode == "as_list" or (len(batch) > 0 and isinstance(batch[0], (str, bytes)))


def _get_layout(batch: Any, spec: CollateSpec) -> Any:
    """Return a value that is equal for batches that can be merged."""
    if isinstance(batch, dict):
        return {key: _get_layout(child, spec.get_batch_child(key)) for key, child in batch.items()}
    if isinstance(batch, (list, tuple)) and not _has_entry_per_sample(batch, spec):
        return [_get_layout(child, spec.get_child(index)) for index, child in enumerate(batch)]
    if isinstance(batch, DeferredColumn):
        return batch.get_layout()
    is_uneven = isinstance(batch, Ragged) or (isinstance(batch, torch.Tensor) and spec.is_explicit)
    if is_uneven and not (batch.values if isinstance(batch, Ragged) else batch).is_cpu:
        return object()  # uneven rows are merged on the host only
    if isinstance(batch, Ragged):
        return Ragged, batch.values.dtype, batch.values.shape[1:]
    if isinstance(batch, torch.Tensor):
        is_padded = isinstance(spec.collate_mode, Pad) and is_plain_tensor(batch)
        return batch.dtype, batch.device, batch.ndim if is_padded else batch.shape
    return type(batch)


class _MergingReader:
    def __init__(self, readers: list[BatchReader], offsets: Array, spec: CollateSpec, allocator: Allocator) -> None:
        self._readers, self._source_offsets, self._spec, self._allocator = readers, offsets, spec, allocator
        self.defers_columns = defers_columns(readers[0])

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        if not len(indices):
            yield from self._readers[0].read_batches(indices, batch_offsets)
            return
        sources = []
        for source, positions in group_positions(np.searchsorted(self._source_offsets[1:], indices, "right")):
            offsets = np.searchsorted(positions, batch_offsets).tolist()
            source_indices = indices[positions] - self._source_offsets[source]
            batches = self._readers[source].read_batches(source_indices, sorted(set(offsets)))
            sources.append((positions, offsets, batches))
        for index, start in enumerate(batch_offsets[:-1]):
            part_positions, parts = zip(
                *[
                    (positions[offsets[index] : offsets[index + 1]] - start, next(batches))
                    for positions, offsets, batches in sources
                    if offsets[index] < offsets[index + 1]
                ]
            )
            yield parts[0] if len(parts) == 1 else self._merge_parts(parts, part_positions, self._spec)

    def _merge_parts(self, parts: Sequence[Any], part_positions: Sequence[Array], spec: CollateSpec) -> Any:
        """Return the batch that has the samples of `parts[i]` at `part_positions[i]`."""

        def merge_child(key: Any) -> Any:
            return self._merge_parts([part[key] for part in parts], part_positions, spec.get_batch_child(key))

        first = parts[0]
        if isinstance(first, torch.Tensor) and all(map(is_plain_tensor, parts)):
            return self._merge_tensors(parts, part_positions, spec.collate_mode)
        if isinstance(first, dict):
            return {key: merge_child(key) for key in first}
        if first is None:
            return None
        if isinstance(first, (list, tuple)) and not _has_entry_per_sample(first, spec):
            return list(map(merge_child, range(len(first))))
        order = np.concatenate(part_positions).argsort()
        if isinstance(first, DeferredColumn):
            return first.merge_columns(parts, order.tolist())
        if isinstance(first, torch.Tensor):
            return torch.cat(list(parts))[torch.from_numpy(order)]
        if isinstance(first, Ragged):
            lengths = np.concatenate([part.lengths.numpy() for part in parts])
            values = np.concatenate([to_storage_array(part.values)[0] for part in parts])
            values = values.take(concatenate_ranges((lengths.cumsum() - lengths)[order], lengths[order]), 0)
            return create_ragged_from_lengths(from_storage_array(values, first.values.dtype), lengths[order].tolist())
        entries = [entry for part in parts for entry in part]
        return type(first)(map(entries.__getitem__, order.tolist()))

    def _merge_tensors(self, parts: Sequence[torch.Tensor], part_positions: Sequence[Array], pad: Any) -> torch.Tensor:
        dtype, shapes = parts[0].dtype, {part.shape[1:] for part in parts}
        try:
            shape = get_padded_shape(list(shapes), pad) if len(shapes) > 1 else parts[0].shape[1:]
        except TreeValidationError as error:
            raise_with_path(error, "field")
        merged = self._allocator.allocate_array((sum(map(len, part_positions)), *shape), dtype)
        if len(shapes) > 1:  # each part was padded to its own widest row
            merged[...] = encode_fill_value(pad.value, dtype)
        for positions, part in zip(part_positions, parts):
            region = []
            if len(shapes) > 1:
                sizes = zip(part.shape[1:], shape)
                region = [slice(total - size, None) if pad.side == "left" else slice(size) for size, total in sizes]
            merged[(positions, *region)] = to_storage_array(part)[0]
        return from_storage_array(merged, dtype)

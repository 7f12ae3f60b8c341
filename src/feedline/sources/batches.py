"""Read batches from a source without a loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR
from feedline.batch.collate import Collation
from feedline.batch.ragged import Ragged
from feedline.batch.spec import CollateSpec
from feedline.sources.base import BatchSource, defers_columns
from feedline.sources.deferred import PendingBatch, find_deferred_columns
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, get_type_name

# The approximate size of a batch in a scan of a whole source.
_BATCH_BYTES = 1 << 23
_MAX_BATCH_ROWS = 1 << 16


def create_batch_function(source: BatchSource) -> Callable[[Array], Any]:
    """Return a function from valid indices to the batch that a loader without options would make of them."""
    reader, spec = source.create_reader(CollateSpec(), DEFAULT_ALLOCATOR), source.resolve_spec(CollateSpec())

    def read_batch(indices: Array) -> Any:
        if reader is None:
            return Collation(indices=indices).collate_samples([source[index] for index in indices.tolist()], spec)
        batch = next(reader.read_batches(indices, [0, len(indices)]))
        if not defers_columns(reader):
            return batch
        pending = PendingBatch(find_deferred_columns(batch), indices, DEFAULT_ALLOCATOR)
        pending.raise_errors()
        return pending.complete_batch(batch)

    return read_batch


def iter_bounded_batches(source: BatchSource) -> Iterator[tuple[int, Any]]:
    """Yield the row count and the batch of consecutive ranges of `source`, each sized by the bytes of the last."""
    read_batch, start, row_count = create_batch_function(source), 0, 16
    while start < len(source):
        row_count = min(row_count, len(source) - start)
        batch = read_batch(np.arange(start, start + row_count))
        batch_bytes = _estimate_bytes(batch)
        yield row_count, batch
        start += row_count
        row_count = max(min(row_count * _BATCH_BYTES // (batch_bytes + 1), 8 * row_count, _MAX_BATCH_ROWS), 1)


def compute_function_mask(source: BatchSource, condition: Callable[[Any], Any]) -> Array:
    """Call `condition` on consecutive batches of `source`, and return its results as one boolean array."""
    masks = [_convert_mask(condition(batch), row_count).copy() for row_count, batch in iter_bounded_batches(source)]
    return np.concatenate([np.empty(0, bool), *masks])


def _estimate_bytes(batch: Any) -> int:
    if isinstance(batch, Mapping):
        return sum(map(_estimate_bytes, batch.values()))
    if isinstance(batch, (list, tuple)):
        entries = batch[:: len(batch) // 256 + 1]  # a sample of a long list
        return sum(map(_estimate_bytes, entries)) * len(batch) // max(len(entries), 1)
    batch = batch.values if isinstance(batch, Ragged) else batch
    return 64 + (len(batch) if isinstance(batch, (str, bytes)) else int(getattr(batch, "nbytes", 0)))


def _convert_mask(result: Any, row_count: int) -> Array:
    mask = result.numpy(force=True) if isinstance(result, torch.Tensor) else np.asarray(result)
    if mask.dtype != bool or mask.shape != (row_count,):
        raise ValueError(
            f"condition receives a batch, and must return one boolean for each of its {row_count} samples; "
            f"found {get_type_name(result)} with dtype {mask.dtype} and shape {mask.shape}"
        )
    return mask


def select_paths(paths: Iterable[KeyPath], sample: Any) -> Any:
    """Return `sample` with only the fields at `paths`."""
    if () in paths:
        return sample
    keys = dict.fromkeys(path[0] for path in paths)
    selected = {key: select_paths([path[1:] for path in paths if path[0] == key], sample[key]) for key in keys}
    return selected if isinstance(sample, Mapping) else tuple(selected.values())

"""Consecutive batches that are read, copied and converted as one, and split only on the device."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from feedline.batch.added_fields import insert_added_fields
from feedline.batch.ragged import Ragged
from feedline.batch.spec import CollateSpec, Pad
from feedline.batch.splitting import split_rows
from feedline.batch.uneven_rows import UnevenRows, can_pad_on_device, plan_rows, split_uneven_rows

# A group, and a block of a transfer, holds about this much.
MAX_GROUP_BYTES = 1 << 23
MAX_GROUP_BATCH_COUNT = 256


class BatchGroup:
    """Creating one raises `TypeError` unless `split_batches` can split `batch`, which has the rows of all batches.

    A field that `spec` pads must be a `Ragged` in `batch`.
    """

    def __init__(self, batch: Any, row_counts: list[int], spec: CollateSpec) -> None:
        self.row_counts, self._row_count = row_counts, sum(row_counts)
        self.byte_count, self.has_uneven_rows = 0, False
        self.batch = self._prepare_node(batch, spec)

    def _prepare_node(self, node: Any, spec: CollateSpec) -> Any:
        pad = spec.collate_mode if isinstance(spec.collate_mode, Pad) else None
        if type(node) is Ragged and node.values.is_cpu and (pad is None or can_pad_on_device(pad, node.values.dtype)):
            self.byte_count, self.has_uneven_rows = self.byte_count + node.values.nbytes, True
            return plan_rows(node.values, None, node.lengths.numpy(), self.row_counts, pad)
        if spec.collate_mode is None:
            if type(node) is Tensor and node.shape[:1] == (self._row_count,) and node.is_cpu and not node.requires_grad:
                self.byte_count += node.nbytes
                return node
            if _has_string_rows(node) and len(node) == self._row_count:
                self.byte_count += 64 * len(node) + sum(map(len, node))
                return StringRows(node)
            if type(node) is dict and node:
                return {key: self._prepare_node(child, spec.get_child(key)) for key, child in node.items()}
            if type(node) is list and node:
                return [self._prepare_node(child, spec.get_child(index)) for index, child in enumerate(node)]
        raise TypeError(f"a group cannot have a field of {type(node)}")


class StringRows:
    """Hides strings from the traversals of a transfer."""

    def __init__(self, strings: Any) -> None:
        self.strings = strings


def _has_string_rows(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > 0 and type(node[0]) in (str, bytes)


def split_batches(node: Any, row_counts: list[int]) -> Iterator[Any]:
    """Split the `batch` of a `BatchGroup`, or its copy on a device."""
    if type(node) is Tensor:
        return iter(split_rows(node, row_counts))
    if type(node) is UnevenRows:
        return split_uneven_rows(node)
    if type(node) is StringRows:
        offsets = itertools.pairwise(itertools.accumulate(row_counts, initial=0))
        return (node.strings[start:stop] for start, stop in offsets)
    if type(node) is list:
        return map(list, zip(*[split_batches(child, row_counts) for child in node]))
    columns = zip(*[split_batches(child, row_counts) for child in node.values()])
    batches = map(dict, map(zip, itertools.repeat(list(node)), columns))
    pads = [child.shapes.pad for child in node.values() if type(child) is UnevenRows]
    return map(insert_added_fields, batches) if any(pad and pad.added_keys for pad in pads) else batches

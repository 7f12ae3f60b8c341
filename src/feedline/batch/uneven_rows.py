"""Pad or join the rows of many batches on a device. The host plans from lengths, so no value is read back."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.batch.added_fields import PaddedWithFields
from feedline.batch.padding import encode_fill_value, get_padded_shape
from feedline.batch.ragged import create_unchecked
from feedline.batch.spec import Pad
from feedline.batch.splitting import split_rows
from feedline.tree.arrays import STORAGE_DTYPES
from feedline.tree.dtype_names import Array

# Every kernel supports these, which is not so for unsigned or 8-bit floating types.
_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def select_items(values: Tensor, indices: Tensor) -> Tensor:
    return _view_as_integers(values).index_select(0, indices).view(values.dtype)


def _view_as_integers(values: Tensor) -> Tensor:
    return values.view(_INTEGER_DTYPES.get(values.itemsize, values.dtype))


def can_pad_on_device(pad: Pad, dtype: torch.dtype) -> bool:
    """The host pads the rare cases that remain: other axes, and conversions whose values must be checked."""
    target = pad.dtype or dtype
    is_exact = not dtype.is_floating_point and np.can_cast(STORAGE_DTYPES[dtype], STORAGE_DTYPES[target])
    return pad.axis == 0 and len(pad.multiples) == 1 and (target.is_floating_point or is_exact) and not dtype.is_complex


class BatchShapes:
    """What stays on the host. It is no dataclass, so that a transfer does not traverse it."""

    def __init__(self, pad: Pad | None, row_counts: list[int], widths: list[int], value_count: int) -> None:
        self.pad, self.row_counts, self.widths, self.value_count = pad, row_counts, widths, value_count
        # Without `pad`, a width is the number of items in a whole batch.
        self.item_counts = widths if pad is None else list(map(math.prod, zip(row_counts, widths)))


@dataclasses.dataclass(eq=False)
class UnevenRows:
    """Rows of `values` that become one field of several batches, once `tables` are on the same device."""

    values: Tensor
    tables: dict[str, Tensor]
    shapes: BatchShapes


def plan_rows(
    values: Tensor, starts: Array | None, lengths: Array, row_counts: list[int], pad: Pad | None
) -> UnevenRows:
    """Row `i` is `lengths[i]` items from `starts[i]`. Without `starts`, the rows are all of `values`, end to end."""
    offsets, batch_offsets = np.concatenate([[0], lengths.cumsum()]), np.cumsum([0, *row_counts])
    item_shape = tuple(values.shape[1:])
    tables = {} if starts is None else {"lengths": lengths, "distances": starts - offsets[:-1]}
    if pad is None:
        widths, bounds = np.diff(offsets[batch_offsets]).tolist(), itertools.pairwise(batch_offsets.tolist())
        tables["offsets"] = np.concatenate([offsets[start : stop + 1] - offsets[start] for start, stop in bounds])
    else:
        encode_fill_value(pad.value, pad.dtype or values.dtype)
        max_lengths = np.maximum.reduceat(lengths, batch_offsets[:-1]).tolist() if len(lengths) else [0]
        widths_by_length = {each: get_padded_shape([(each, *item_shape)], pad)[0] for each in set(max_lengths)}
        widths = list(map(widths_by_length.__getitem__, max_lengths))
        # Each row is a run of values and a run of padding.
        step = -1 if pad.side == "left" else 1
        tables["run_lengths"] = np.column_stack([lengths, np.repeat(widths, row_counts) - lengths][::step]).ravel()
        tables["is_value"] = np.tile([True, False][::step], len(lengths))
        if pad.sizes is not None:
            tables["sizes"] = np.column_stack(np.broadcast_arrays(lengths, *item_shape)) if item_shape else lengths
    tensors = {name: torch.from_numpy(table) for name, table in tables.items()}
    return UnevenRows(values, tensors, BatchShapes(pad, row_counts, widths, int(offsets[-1])))


def split_uneven_rows(rows: UnevenRows) -> Iterator[Any]:
    """Without `output_size`, `repeat_interleave` would synchronize."""
    values, tables, shapes, pad = rows.values, rows.tables, rows.shapes, rows.shapes.pad
    if "distances" in tables:
        distances = tables["distances"].repeat_interleave(tables["lengths"], output_size=shapes.value_count)
        values = select_items(values, distances + torch.arange(shapes.value_count, device=values.device))
    if pad is None:
        offsets = split_rows(tables["offsets"], [row_count + 1 for row_count in shapes.row_counts])
        return map(create_unchecked, split_rows(values, shapes.item_counts), offsets)
    mask = tables["is_value"].repeat_interleave(tables["run_lengths"], output_size=sum(shapes.item_counts))
    dtype = pad.dtype or values.dtype
    integers = _view_as_integers(values.to(dtype))
    fill_value = encode_fill_value(pad.value, dtype).view(STORAGE_DTYPES[integers.dtype]).item()
    padded = torch.full((len(mask), *values.shape[1:]), fill_value, dtype=integers.dtype, device=values.device)
    padded.masked_scatter_(mask.view(-1, *[1] * (values.ndim - 1)), integers)
    batches, added = _split_padded(padded.view(dtype), shapes), []
    if pad.sizes is not None:
        added.append(split_rows(tables["sizes"], shapes.row_counts))
    if pad.mask is not None:
        added.append(_split_padded(mask.long(), shapes))
    return map(PaddedWithFields, batches, itertools.repeat(pad), map(list, zip(*added))) if added else iter(batches)


def _split_padded(values: Tensor, shapes: BatchShapes) -> list[Tensor]:
    item_shape, parts = tuple(values.shape[1:]), split_rows(values, shapes.item_counts)
    return [part.view(rows, width, *item_shape) for part, rows, width in zip(parts, shapes.row_counts, shapes.widths)]

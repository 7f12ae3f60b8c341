"""Read batches from a table with one gather per column, without constructing samples."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.added_fields import create_collision_error, insert_added_fields, reject_added_keys
from feedline.batch.allocators import Allocator
from feedline.batch.collate import Collation
from feedline.batch.padding import BufferJoiner
from feedline.batch.ragged import Ragged, create_ragged_from_lengths, create_unchecked
from feedline.batch.spec import CollateSpec, Pad
from feedline.batch.variable_length import create_buffer_joiner
from feedline.storage.addresses import (
    MAX_STAGED_ROW_BYTES,
    get_column_accessor,
    get_inner_shape,
    get_stride_bytes,
    slice_memory,
)
from feedline.storage.schema import Field, NumericField, RecordField, TextField, iter_leaf_fields
from feedline.storage.spans import copy_spans
from feedline.storage.table import RowLocations, Table
from feedline.tree.arrays import from_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError, raise_with_path

# Takes row locations and batch offsets, and yields the column's value for each batch.
ColumnReader = Callable[[Any, list[int]], Iterator[Any]]

# The limit on the memory that all column readers together hold for batches not yet yielded.
MAX_STAGING_BYTES = 1 << 23
# A join holds an object for each row, and so many would start the garbage collector.
_MIN_COPIED_SPAN_COUNT = 1024


class TableReader:
    """A `BatchReader` over the rows of `table`. `spec` must be resolved against `field`."""

    def __init__(self, table: Table, field: Field, spec: CollateSpec, allocator: Allocator) -> None:
        self._table = table
        try:
            self._read_columns = create_column_reader(table, field, spec, allocator, in_tuple=False, in_dict=False)
        except TreeValidationError as error:
            raise_with_path(error, "batch")
        row_bytes = sum(estimate_staged_row_bytes(leaf) for _, leaf in iter_leaf_fields(field))
        self._max_rows = MAX_STAGING_BYTES // max(row_bytes, 1)

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        if len(indices) <= self._max_rows:
            return self._read_columns(self._table.locate_rows(indices), batch_offsets)
        return itertools.chain.from_iterable(
            self._read_columns(self._table.locate_rows(group_indices), group_offsets)
            for group_indices, group_offsets in iter_batch_groups(indices, batch_offsets, self._max_rows)
        )


def iter_batch_groups(indices: Array, batch_offsets: list[int], max_rows: int) -> Iterator[tuple[Array, list[int]]]:
    """Yield the indices and batch offsets of consecutive batches with at most `max_rows` rows, or of one batch."""
    first_batch = 0
    while first_batch < len(batch_offsets) - 1:
        start = batch_offsets[first_batch]
        stop_batch = max(bisect.bisect_right(batch_offsets, start + max_rows) - 1, first_batch + 1)
        group_offsets = [offset - start for offset in batch_offsets[first_batch : stop_batch + 1]]
        yield indices[start : batch_offsets[stop_batch]], group_offsets
        first_batch = stop_batch


def estimate_staged_row_bytes(field: Field) -> int:
    row_bytes = 0
    if isinstance(field, NumericField) and field.is_fixed_shape:
        row_bytes = get_stride_bytes(field) * (field.known_shape or (1,))[0]
    return 24 + (row_bytes if row_bytes <= MAX_STAGED_ROW_BYTES else 0)


def check_added_keys(spec: CollateSpec, in_dict: bool) -> None:
    if isinstance(spec.collate_mode, Pad) and not in_dict:
        reject_added_keys(spec.collate_mode)


def create_column_reader(
    table: Table, field: Field, spec: CollateSpec, allocator: Allocator, in_tuple: bool, in_dict: bool
) -> ColumnReader:
    check_added_keys(spec, in_dict)
    if spec.collate_mode != "as_list" and not field.nullable:
        if isinstance(field, RecordField) and field.fields:
            return _create_record_reader(table, field, spec, allocator)
        if isinstance(field, NumericField) and field.is_fixed_shape and spec.collate_mode is None:
            accessor = get_column_accessor(table, field)
            return lambda locations, batch_offsets: accessor.read_batches(locations, batch_offsets, allocator)
        if isinstance(field, TextField) or (
            isinstance(field, NumericField) and (field.is_fixed_shape or field.is_ragged)
        ):
            return _create_span_reader(table, field, spec, allocator, in_tuple)
    read_row, chunk_offsets = table.create_row_reader(field), np.array(table.chunk_offsets)

    def read_and_collate_rows(locations: RowLocations, batch_offsets: list[int]) -> Iterator[Any]:
        rows = chunk_offsets[locations.chunk_indices] + locations.row_indices
        for start, stop in itertools.pairwise(batch_offsets):
            values = [read_row(row) for row in rows[start:stop].tolist()]
            try:
                batch = Collation(allocator).collate_column(values, spec) if values else values
            except TreeValidationError as error:
                raise_with_path(error, "field")
            yield batch  # outside `try`: closing the generator at interpreter exit would evaluate a cleared global

    return read_and_collate_rows


def _create_record_reader(table: Table, field: RecordField, spec: CollateSpec, allocator: Allocator) -> ColumnReader:
    is_tuple = field.is_tuple
    readers = [
        create_column_reader(table.get_column(name), child, spec.get_child(key), allocator, is_tuple, not is_tuple)
        for key, (name, child) in zip(field, field.fields.items())
    ]
    return combine_column_readers(readers, field, spec)


def combine_column_readers(readers: list[ColumnReader], field: RecordField, spec: CollateSpec) -> ColumnReader:
    """Return a reader of the record `field`, given one for each of its children."""
    is_tuple = field.is_tuple
    repeated_keys = itertools.repeat(list(field))
    batch_keys = list(field)
    for key, child in spec.children.items():
        for option, added_key in child.collate_mode.added_keys.items() if isinstance(child.collate_mode, Pad) else ():
            if added_key in batch_keys:
                raise create_collision_error(option, added_key, key)
            batch_keys.append(added_key)
    adds_fields = len(batch_keys) > len(field.fields)

    def read_records(locations: Any, batch_offsets: list[int]) -> Iterator[Any]:
        columns = zip(*[reader(locations, batch_offsets) for reader in readers])
        if is_tuple:
            return map(list, columns)
        batches = map(dict, map(zip, repeated_keys, columns))
        return map(insert_added_fields, batches) if adds_fields else batches

    return read_records


def _create_span_reader(
    table: Table, field: Field, spec: CollateSpec, allocator: Allocator, in_tuple: bool
) -> ColumnReader:
    accessor, stride = get_column_accessor(table, field), get_stride_bytes(field)
    is_ragged = spec.collate_mode == "ragged" and stride > 0
    if isinstance(field, NumericField):
        pad = spec.collate_mode if isinstance(spec.collate_mode, Pad) else None
        join_buffers = create_buffer_joiner(get_inner_shape(field), field.dtype, pad, allocator)
    else:
        join_buffers = _create_text_joiner(field == TextField(is_binary=True), in_tuple)

    def read_spans(locations: RowLocations, batch_offsets: list[int]) -> Iterator[Any]:
        addresses, lengths = accessor.get_spans(locations)
        if is_ragged and len(batch_offsets) == 2 and len(lengths) >= _MIN_COPIED_SPAN_COUNT:
            yield _copy_ragged(addresses, lengths, field, allocator)
            return
        spans = np.stack([addresses, addresses + lengths * stride, lengths])
        for start, stop in itertools.pairwise(batch_offsets):
            start_addresses, stop_addresses, batch_lengths = spans[:, start:stop].tolist()
            try:
                batch = [join_buffers(slice_memory(start_addresses, stop_addresses), batch_lengths)]
            except TreeValidationError as error:
                raise_with_path(error, "field")
            yield batch.pop()  # a reference in this frame would keep the batch's memory from reuse

    return read_spans


def _copy_ragged(addresses: Array, lengths: Array, field: Any, allocator: Allocator) -> Ragged:
    offsets, stride = np.concatenate([[0], lengths.cumsum()]), get_stride_bytes(field)
    values = allocator.allocate_array((int(offsets[-1]), *get_inner_shape(field)), field.dtype)
    copy_spans(values, offsets[:-1] * stride, addresses, lengths * stride)
    return create_unchecked(from_storage_array(values, field.dtype), torch.from_numpy(offsets))


def _create_text_joiner(is_binary: bool, in_tuple: bool) -> BufferJoiner:
    def collate_strings(buffers: Sequence[Any], lengths: list[int]) -> Any:
        encoded = map(memoryview.tobytes, buffers)
        # `collate` returns the strings of a tuple sample as a tuple.
        return (tuple if in_tuple else list)(encoded if is_binary else map(bytes.decode, encoded))

    return collate_strings


def reshape_to_windows(batch: Any, field: Field, window_count: int, window_size: int) -> Any:
    if isinstance(field, RecordField) and not field.nullable:
        children = {
            key: reshape_to_windows(batch[key], child, window_count, window_size) for key, child in field.items()
        }
        return list(children.values()) if field.is_tuple else children
    if batch is None or isinstance(batch, torch.Tensor):
        return batch if batch is None else batch.view(window_count, window_size, *batch.shape[1:])
    windows = [slice(index * window_size, (index + 1) * window_size) for index in range(window_count)]
    if not isinstance(batch, Ragged):
        return [list(batch[window]) for window in windows]
    lengths = [batch.lengths[window].tolist() for window in windows]
    return list(map(create_ragged_from_lengths, map(torch.clone, batch.values.split(list(map(sum, lengths)))), lengths))

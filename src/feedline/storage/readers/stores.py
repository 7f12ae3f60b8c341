"""Read the rows of a `Store` as Arrow chunks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.storage import blocks
from feedline.storage.casting import cast_array
from feedline.storage.layout import Chunk, get_arrow_type
from feedline.storage.schema import Field, RecordField, renumber_tuple_columns
from feedline.storage.store import Store
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array

# The size of the rows of an unmapped store that are loaded, concurrently, at once.
_LOADED_BYTES = 64 << 20


def iter_store_chunks(store: Store) -> Iterator[Chunk]:
    if not len(store):
        stored_field = renumber_tuple_columns(store.schema)
        yield Chunk(stored_field, pa.nulls(0, get_arrow_type(stored_field)))
        return
    if store.source.is_mapped:
        yield from _iter_table_chunks(store, store.source.table, range(len(store)))
        return
    block_map, start = store.source.block_map, 0
    row_bytes = block_map.block_bytes / np.diff(block_map.row_offsets) + 16
    max_bytes = min(_LOADED_BYTES, (block_map.cache_bytes or 2**62) // 4)
    while start < len(store):
        rows = store.get_table_rows(np.arange(start, min(start + int(max_bytes / row_bytes.min()) + 1, len(store))))
        row_count = max(int(np.searchsorted(row_bytes[block_map.find_blocks(rows)].cumsum(), max_bytes)), 1)
        yield from _iter_table_chunks(store, store.source.load_table(rows[:row_count]), range(start, start + row_count))
        start += row_count


def _iter_table_chunks(store: Store, table: Table, indices: range) -> Iterator[Chunk]:
    field, stored_field = store.schema, renumber_tuple_columns(store.schema)
    table = Table([_select_columns(chunk, field) for chunk in table.chunks], table.chunk_offsets)
    row_bytes = np.array([chunk.nbytes / len(chunk) + 16 for chunk in table.chunks])
    start, max_row_count = indices.start, max(int(blocks.BLOCK_BYTES / row_bytes.min()), 1)
    while start < indices.stop:
        rows = store.get_table_rows(np.arange(start, min(start + max_row_count, indices.stop)))
        chunk_indices, row_indices = np.broadcast_arrays(*table.locate_rows(rows))
        row_count = max(int(np.searchsorted(row_bytes[chunk_indices].cumsum(), blocks.BLOCK_BYTES)), 1)
        store.row_loader.verify_rows(rows[:row_count])  # a copy would give corrupt rows valid checksums
        array = _take_rows(table, chunk_indices[:row_count], row_indices[:row_count], field, stored_field)
        # The writer may hold small chunks for long, which must not pin their blocks.
        yield Chunk(stored_field, array if store.source.is_mapped else pa.concat_arrays([array]))
        start += row_count


def _select_columns(array: Any, field: Field) -> Any:
    if not isinstance(field, RecordField) or not field:
        return array
    children = [_select_columns(array.field(name), child) for name, child in field.fields.items()]
    return pa.StructArray.from_arrays(children, list(field.fields), mask=array.is_null() if array.null_count else None)


def _take_rows(table: Table, chunk_indices: Array, row_indices: Array, field: Field, stored_field: Field) -> Any:
    """Arrow's own `take` would first concatenate all chunks."""
    order = np.argsort(chunk_indices, kind="stable")
    parts = []
    for positions in np.split(order, np.flatnonzero(np.diff(chunk_indices[order])) + 1):
        chunk, rows = table.chunks[chunk_indices[positions[0]]], row_indices[positions]
        part = chunk.slice(int(rows[0]), len(rows)) if _is_consecutive(rows) else chunk.take(rows)
        parts.append(cast_array(part, field, stored_field))
    array = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
    return array if _is_consecutive(order) else array.take(np.argsort(order))


def _is_consecutive(indices: Array) -> bool:
    return bool((np.diff(indices) == 1).all())

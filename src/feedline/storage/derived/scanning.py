"""Read some columns of a split in row order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.storage.derived.columns import ColumnPath, find_column_field, iter_blocks
from feedline.storage.layout import get_arrow_type
from feedline.storage.schema import NumericField
from feedline.storage.source import SplitSource
from feedline.storage.table import Block
from feedline.tree.dtype_names import Array

_STORED_VALUE_ROWS = 1 << 20
_STORED_DTYPE_NAMES = "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float32", "float64"


def scan_columns(source: SplitSource, rows: Array | None, paths: Sequence[ColumnPath]) -> Iterator[Block]:
    """Yield slices of the table that have at least the columns at `paths`, and `rows` or else all rows."""
    start = 0
    # The block index stores some scalars, so that a filter on a label need not download the images.
    while start < source.table_row_count and (array := _read_stored_values(source, start, paths)) is not None:
        yield Block(start, array)
        start += len(array)
    if start:
        rows = np.arange(start, source.table_row_count) if rows is None else rows[rows >= start]
    for table in source.iter_tables(rows):
        for first_row, array in iter_blocks(table, paths):
            if first_row + len(array) > start:
                yield Block(max(first_row, start), array.slice(max(start - first_row, 0)))


def _read_stored_values(source: SplitSource, start: int, paths: Sequence[ColumnPath]) -> Any:
    if source.is_mapped or not paths:
        return None
    rows, arrays = np.arange(start, min(start + _STORED_VALUE_ROWS, source.table_row_count)), []
    for path in paths:
        field = find_column_field(source.field, path)
        is_scalar = isinstance(field, NumericField) and field.shape == () and field.dtype_name in _STORED_DTYPE_NAMES
        if (
            field is None
            or len(path) != 1
            or not is_scalar
            or (values := source.read_stored_lengths(path, rows)) is None
        ):
            return None
        arrays.append(pa.array(values).cast(get_arrow_type(field), safe=False))
    return pa.StructArray.from_arrays(arrays, [path[0] for path in paths])

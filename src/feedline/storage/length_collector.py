"""Collect the row lengths that a data file stores beside its block index, so that planning reads no blocks."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.storage.buffers import get_data_bytes, get_list_lengths
from feedline.storage.schema import Field, NumericField, RecordField
from feedline.tree.dtype_names import COMMON_DTYPES, Array

# Bounds the work for each block of a wide schema.
_MAX_COLUMNS_PER_KIND = 16
# Scalars, such as durations, are copied only if the rows are this many times larger.
_MIN_ROW_TO_SCALAR_RATIO = 50

_Column = tuple[tuple[str, ...], NumericField]


def _iter_numeric_columns(field: Field, path: tuple[str, ...] = ()) -> Iterator[_Column]:
    if isinstance(field, NumericField) and not field.nullable:
        yield path, field
    elif isinstance(field, RecordField) and not field.nullable:
        for name, child in field.fields.items():
            yield from _iter_numeric_columns(child, (*path, name))


def _select_columns(field: Field, row_bytes: float) -> list[_Column]:
    ragged_columns, scalar_columns = [], []
    for path, leaf in _iter_numeric_columns(field):
        if leaf.is_ragged:
            ragged_columns.append((path, leaf))
        elif leaf.shape == () and leaf.dtype_name in COMMON_DTYPES and leaf.storage_dtype.kind in "iuf":
            scalar_columns.append((path, leaf))
    del ragged_columns[_MAX_COLUMNS_PER_KIND:], scalar_columns[_MAX_COLUMNS_PER_KIND:]
    scalar_bytes = sum(leaf.storage_dtype.itemsize for _, leaf in scalar_columns)
    return ragged_columns + (scalar_columns if scalar_bytes * _MIN_ROW_TO_SCALAR_RATIO <= row_bytes else [])


class LengthCollector:
    """The first chunk determines the columns."""

    def __init__(self, field: Field) -> None:
        self.byte_count = 0
        self._field = field
        self._columns: dict[_Column, list[Array]] | None = None

    def append_chunk(self, chunk: Any, byte_count: int) -> None:
        if self._columns is None:
            self._columns = {column: [] for column in _select_columns(self._field, byte_count / len(chunk))}
        for (path, field), arrays in list(self._columns.items()):
            column = functools.reduce(
                lambda parent, name: parent if parent.null_count else parent.field(name), path, chunk
            )
            if column.null_count:  # the field has become nullable
                del self._columns[path, field]
                continue
            if field.is_ragged:
                lengths = get_list_lengths(column)
                arrays.append(lengths.astype(np.min_scalar_type(lengths.max())))
            else:
                arrays.append(get_data_bytes(column).view(field.storage_dtype).copy())
            self.byte_count += arrays[-1].nbytes

    def pop_lengths(self) -> dict[tuple[str, ...], Array]:
        columns, self._columns = self._columns or {}, {}
        return {path: np.concatenate(columns.pop((path, field))) for path, field in list(columns)}

"""The fields of packed and chunked rows: their stored source, dtype and fill values."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from feedline.batch.padding import encode_fill_value
from feedline.sources.lengths import LengthReader
from feedline.storage.addresses import get_column_accessor, get_inner_shape, get_stride_bytes
from feedline.storage.derived.columns import get_column_path
from feedline.storage.number_casts import can_convert_numbers, convert_numbers
from feedline.storage.row_loader import RowLoader
from feedline.storage.schema import NumericField
from feedline.storage.store import Store
from feedline.storage.table import RowLocations, Table
from feedline.tree.arrays import DTYPE_NAMES
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, TreeValidationError, format_path, raise_with_path
from feedline.tree.paths import parse_key_path

LABELS_KEY = "labels"
GENERATED_KEYS = "position_ids", "segment_ids"


@dataclasses.dataclass(frozen=True)
class RowField:
    """A field of a row. With `dtype=None` it has the stored dtype. `first` and `eos` are not written if None."""

    path: KeyPath
    dtype: torch.dtype | None = None
    pad: Any = 0
    first: Any = None
    eos: Any = None


def check_row_length(length: Any) -> int:
    if not isinstance(length, (int, np.integer)) or isinstance(length, bool) or length < 1:
        raise ValueError(f"length must be a positive integer, found {length!r}")
    return int(length)


def check_row_keys(paths: list[KeyPath]) -> None:
    keys = [path[-1] for path in paths if path]
    if not paths or len({*keys, *GENERATED_KEYS}) < len(paths) + len(GENERATED_KEYS):
        raise ValueError(f"fields must have keys that differ from each other and from {GENERATED_KEYS}, found {paths}")


def check_dtype(dtype: Any) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype must be a torch.dtype, such as torch.int64, found {dtype!r}")
    return dtype


def get_sequence_field(store: Store, path: KeyPath) -> NumericField:
    field = store.get_column_field(path)
    if (
        not isinstance(field, NumericField)
        or field.nullable
        or not (field.is_ragged or (field.is_fixed_shape and field.shape))
    ):
        remedy = "; remove the nulls with filter or fill_null" if field.nullable else ""
        raise ValueError(f"{format_path('sample', path)}: expected sequences of numbers, found {field}{remedy}")
    return field


def create_sequence_length_reader(store: Store, paths: Iterable[KeyPath]) -> LengthReader:
    """Return a reader of the length that the fields at `paths` must share."""
    readers = {path: store.create_column_length_reader(path) for path in paths if get_sequence_field(store, path)}
    (first_path, read_first_lengths), *other_readers = readers.items()

    def read_lengths(indices: Array | range) -> Array:
        lengths = read_first_lengths(indices)
        for path, read_other_lengths in other_readers:
            for position in np.flatnonzero(read_other_lengths(indices) != lengths)[:1]:
                raise ValueError(
                    f"{format_path('sample', first_path)} and {format_path('sample', path)} differ in length in "
                    f"sample {indices[position]}, so they cannot be packed together"
                )
        return lengths

    return read_lengths


def parse_single_path(name: Any, parameter: str) -> KeyPath:
    if isinstance(name, (list, bool)):
        raise TypeError(f"{parameter} must name one field, found {name!r}; for a nested field, pass a tuple")
    return parse_key_path(name)


def parse_labels_source(store: Store, labels_from: Hashable, paths: list[KeyPath]) -> KeyPath:
    if any(path[-1] == LABELS_KEY for path in paths):
        raise ValueError(f"labels_from={labels_from!r} adds {LABELS_KEY!r}, which is already a field; pass only one")
    path = parse_single_path(labels_from, "labels_from")
    if not (field := get_sequence_field(store, path)).is_integer:
        raise ValueError(f"labels_from={labels_from!r} must name a field of integers, found {field}")
    return path


def is_same_kind(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether both dtypes are integer, floating, complex or boolean."""
    return len({(dtype.is_floating_point, dtype.is_complex, dtype == torch.bool) for dtype in (first, second)}) == 1


def parse_field_values(values: Mapping[Hashable, Any], paths: list[KeyPath], parameter: str) -> dict[KeyPath, Any]:
    for name in values:
        if parse_key_path(name) not in paths:
            raise ValueError(f"{parameter} has the key {name!r}, which is not among the packed fields")
    return {parse_key_path(name): value for name, value in values.items()}


class RowColumn:
    """A `RowField` bound to a store's memory, so it is valid only in this process."""

    def __init__(self, store: Store, loader: RowLoader, row_field: RowField, length: int) -> None:
        self.path = path = row_field.path
        self.stored_field = self.field = stored = get_sequence_field(store, path)
        self.loader, self._column_path = loader, get_column_path(store.schema, path)
        self.inner_shape, self.stride = get_inner_shape(stored), get_stride_bytes(stored)
        self.dtype = dtype = row_field.dtype or stored.dtype
        if dtype != stored.dtype:
            self.field = NumericField(DTYPE_NAMES[dtype], stored.shape)
            if is_same_kind(dtype, stored.dtype):
                self.field = dataclasses.replace(self.field, unit=stored.unit, classes=stored.classes)
        try:
            if not can_convert_numbers(stored, self.field, is_declared=True):
                raise TreeValidationError(ValueError, f"{stored.dtype} cannot be converted to dtype={dtype}")
            self.pad = encode_fill_value(row_field.pad, dtype)
            self.first, self.eos = (
                None if value is None else encode_fill_value(value, dtype) for value in (row_field.first, row_field.eos)
            )
        except TreeValidationError as error:
            raise_with_path(error, format_path("sample", path))
        self.padding = np.full((length, *self.inner_shape), self.pad)
        # Whether `dtype` holds every value of the stored dtype, so that a plain cast needs no check.
        self.is_widening = dtype == stored.dtype or (
            stored.is_integer and self.field.is_integer and np.can_cast(stored.storage_dtype, self.field.storage_dtype)
        )

    def get_spans(self, table: Table, locations: RowLocations) -> tuple[Array, Array]:
        accessor = get_column_accessor(table.get_nested_column(self._column_path), self.stored_field)
        return accessor.get_spans(locations)  # type: ignore[no-any-return]

    def convert_values(self, values: Array) -> Array:
        """Return stored `values` in a dtype that may not hold them all, or raise an error that names one."""
        try:
            return convert_numbers(values, self.stored_field, self.field, is_declared=True)
        except TreeValidationError as error:
            raise_with_path(error, format_path("sample", self.path))

"""Rows of one length that are made of segments of stored sequences. `pack` and `chunk` choose the segments."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.spec import CollateSpec
from feedline.sources.base import BatchReader
from feedline.sources.lengths import LengthReader
from feedline.storage.schema import Field, NumericField, RecordField, select_fields
from feedline.storage.store import Store, parse_selected_paths
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath
from feedline.tree.paths import Fields
from feedline.views.base import StoreView
from feedline.views.pack_fields import (
    GENERATED_KEYS,
    RowColumn,
    RowField,
    create_sequence_length_reader,
    get_sequence_field,
)
from feedline.views.pack_reader import SegmentReader, Segments
from feedline.views.read_checks import PACKED_SAMPLE_CHECKS


class SegmentedView(StoreView):
    def __init__(self, store: Store, length: int, fields: dict[Hashable, RowField]) -> None:
        self.store, self.length, self._fields = store, length, fields
        self._columns = self._open_columns()
        # A mask of ones would let a token attend to the other documents of its row.
        self._mask_keys = [key for key in fields if isinstance(key, str) and key.endswith("attention_mask")]
        self._keys: list[Any] = [key for key in (*fields, *GENERATED_KEYS) if key not in self._mask_keys]

    @abc.abstractmethod
    def locate_segments(self, rows: Array) -> Segments: ...

    @abc.abstractmethod
    def count_tokens(self, rows: Array) -> Array:
        """Return the number of tokens in each of `rows`, without padding."""

    @abc.abstractmethod
    def _create_for_split(self, store: Store) -> "SegmentedView": ...

    def _open_columns(self) -> dict[Hashable, RowColumn]:
        paths = list(dict.fromkeys(field.path for field in self._fields.values()))
        loader = self.store.create_row_loader([path for path in paths if get_sequence_field(self.store, path)])
        return {key: RowColumn(self.store, loader, field, self.length) for key, field in self._fields.items()}

    def _create_sequence_length_reader(self) -> LengthReader:
        return create_sequence_length_reader(self.store, [field.path for field in self._fields.values()])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": None}  # their addresses are valid only in this process

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._columns = self._open_columns()

    def _read_sample(self, index: int) -> dict[Hashable, torch.Tensor]:
        for check_read in PACKED_SAMPLE_CHECKS:
            check_read(self, self._keys)
        batch = next(self._create_segment_reader(DEFAULT_ALLOCATOR).read_batches(np.array([index]), [0, 1]))
        return {key: rows[0] for key, rows in batch.items()}

    @property
    def schema(self) -> Any:
        fields: dict[Any, Field] = dict.fromkeys(GENERATED_KEYS, NumericField("int64", (self.length,)))
        for key, column in self._columns.items():
            fields[key] = dataclasses.replace(column.field, shape=(self.length, *column.inner_shape))
        return RecordField({key: fields[key] for key in self._keys})

    @property
    def splits(self) -> dict[str, Any]:
        return {
            name: self if name == self.store.split else self._create_for_split(split).select(self._keys)
            for name, split in self.store.splits.items()
        }

    def select(self, fields: Fields) -> Self:
        paths = parse_selected_paths(fields)
        select_fields(self.schema, paths)  # validates the paths
        view = copy.copy(self)
        view._keys = list(dict.fromkeys(path[0] for path in paths))
        return view

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> Self:
        paths = list(dict.fromkeys(field.path for field in self._fields.values()))
        is_dict = all(isinstance(key, str) for path in paths for key in path)  # `select` changes a tuple's paths
        store = self.store.select(paths) if is_dict else self.store
        # Datasets are reconciled by the dtypes of their rows. This cast is lazy, and is read only if they differ.
        own_keys = [key for key, field in self._fields.items() if field.dtype and key == field.path[-1]]
        columns = [self._columns[key] for key in own_keys]
        store = store.cast_numbers({column.path: dataclasses.replace(column.field, shape=()) for column in columns})
        if (replaced_store := replace_store(store)) is store:
            return self
        view = copy.copy(self)
        view.store = replaced_store
        view._fields = self._fields | {key: dataclasses.replace(self._fields[key], dtype=None) for key in own_keys}
        view._columns = view._open_columns()
        return view

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        raise TypeError(f"{operation_name} does not apply to packed rows; apply it to the store, and then pack that")

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        return np.full(len(self), self.length)

    def create_length_reader(self, path: KeyPath, axis: int | None = None) -> LengthReader:
        return lambda indices: np.full(len(indices), self.length)

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        return self._create_segment_reader(allocator) if spec.only_stacks_fixed_shapes() else None

    def _create_segment_reader(self, allocator: Allocator) -> SegmentReader:
        columns = {key: self._columns.get(key) for key in self._keys}
        masks = [self._columns[key] for key in self._mask_keys]
        loader = next(iter(self._columns.values())).loader
        return SegmentReader(self.length, loader, self.locate_segments, columns, masks, allocator)

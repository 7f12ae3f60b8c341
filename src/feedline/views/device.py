"""`to`: a view whose rows are held on a device, and gathered there."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from feedline.batch.accelerators import get_copy_engine, get_free_bytes
from feedline.batch.allocators import Allocator
from feedline.batch.device_blocks import follow_current_stream
from feedline.batch.groups import MAX_GROUP_BATCH_COUNT, MAX_GROUP_BYTES
from feedline.batch.spec import CollateSpec, Pad
from feedline.batch.transfer import Device, resolve_device, to_device
from feedline.sources.base import BatchReader, BatchSource, EpochView, MappedIndexReader, WrapperSource
from feedline.sources.length_readers import create_length_reader
from feedline.sources.lengths import LengthReader
from feedline.sources.wrappers import walk_datasets
from feedline.storage.derived.columns import get_column_path
from feedline.storage.derived.view_chunks import has_batched_schema, iter_view_chunks
from feedline.storage.external import ExternalSource, LoadedTable
from feedline.storage.gather import (
    ColumnReader,
    check_added_keys,
    combine_column_readers,
    create_column_reader,
    iter_batch_groups,
)
from feedline.storage.schema import (
    Field,
    NumericField,
    RecordField,
    TextField,
    iter_leaf_fields,
    renumber_tuple_columns,
)
from feedline.storage.store import Store, concatenate_stores
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, TreeValidationError, get_type_name, raise_with_path
from feedline.views.base import View
from feedline.views.device_columns import DeviceColumn, RowGroup, can_reside, upload_columns
from feedline.views.reconciling import replace_stores


def _as_store(part: BatchSource) -> Store:
    """Return the rows of a view that is not one table, such as a pack, as a table in memory."""
    if isinstance(part, Store) and not part.has_transforms:
        return part
    is_random = any(isinstance(each, EpochView) or getattr(each, "is_random", False) for each in walk_datasets(part))
    if is_random or not has_batched_schema(part):
        cause = "changes in each epoch" if is_random else "runs Python code for each sample"
        raise TypeError(
            f"to requires rows that can be read once, but {get_type_name(part)} {cause}; "
            "call to first and use the loader's transform, or pass device to the loader instead"
        )
    return Store({"train": ExternalSource(_load_view, part)}, "train")


def _load_view(view: Any) -> LoadedTable:
    return renumber_tuple_columns(view.schema), Table([chunk.array for chunk in iter_view_chunks(view)]), None


class DeviceView(View, WrapperSource):
    """Holds the innermost sources of its parent, which still decides the row at each index."""

    resident_device = torch.device("cpu")

    def __init__(self, dataset: Any, device: Device) -> None:
        if isinstance(device, torch.dtype):
            raise TypeError(f"to requires a device, found {device}; to cast, pass dtype to the loader")
        self.datasets, self.resident_device = [dataset], resolve_device(device)
        stores = list(map(_as_store, dataset.get_parts().sources))
        self._store = store = stores[0] if len(stores) == 1 else concatenate_stores(stores)
        fields = [(path, field) for path, field in iter_leaf_fields(store.schema) if can_reside(field)]
        self._columns = {
            path: DeviceColumn(store, path, field) for path, field in fields if isinstance(field, NumericField)
        }
        byte_count = sum(column.byte_count for column in self._columns.values())
        free_bytes = get_free_bytes(self.resident_device)
        if free_bytes is not None and byte_count > free_bytes:
            raise torch.OutOfMemoryError(
                f"the rows take {byte_count:,} bytes, but {self.resident_device} has {free_bytes:,} bytes free; "
                "select fewer fields or rows, or pass device to the loader instead"
            )
        upload_columns(list(self._columns.values()), store, self.resident_device)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceView, (self._parent, self.resident_device)

    def __copy__(self) -> "DeviceView":
        view = DeviceView.__new__(DeviceView)
        vars(view).update(vars(self))
        return view

    @property
    def _parent(self) -> Any:
        return self.datasets[0]

    def __len__(self) -> int:
        return len(self._parent)

    def _read_sample(self, index: int) -> Any:
        """One row is cheaper to copy than to gather. Numbers become tensors, so that `collate` keeps the device."""
        map_indices = self._parent.get_parts().map_indices
        sample = self._store[index if map_indices is None else int(map_indices(np.array([index]))[0])]
        return to_device(self._convert_numbers(sample, self._store.schema), self.resident_device)

    def _convert_numbers(self, node: Any, field: Field) -> Any:
        if isinstance(field, RecordField) and not field.nullable:
            children = {key: self._convert_numbers(node[key], child) for key, child in field.items()}
            return tuple(children.values()) if field.is_tuple else children
        return (
            torch.as_tensor(node, dtype=field.dtype) if isinstance(field, NumericField) and can_reside(field) else node
        )

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader:
        store, spec = self._store, self.resolve_spec(spec)
        try:
            read_columns = self._create_column_reader((), store.schema, spec, allocator, None)
        except TreeValidationError as error:
            raise_with_path(error, "batch")
        row_bytes = sum(column.working_bytes for column in self._columns.values()) // max(len(store), 1)
        reader = _DeviceReader(read_columns, self.resident_device, 4 * MAX_GROUP_BYTES // (row_bytes + 8))
        map_indices = self._parent.get_parts().map_indices
        return reader if map_indices is None else MappedIndexReader(reader, map_indices)

    def _create_column_reader(
        self, path: KeyPath, field: Field, spec: CollateSpec, allocator: Allocator, parent: RecordField | None
    ) -> ColumnReader:
        in_tuple, in_dict = (False, False) if parent is None else (parent.is_tuple, not parent.is_tuple)
        check_added_keys(spec, in_dict)
        if isinstance(field, RecordField) and field.fields and not field.nullable and spec.collate_mode != "as_list":
            readers = [
                self._create_column_reader((*path, key), child, spec.get_child(key), allocator, field)
                for key, child in field.items()
            ]
            return combine_column_readers(readers, field, spec)
        if path in self._columns and self._columns[path].can_gather(spec):
            pad = spec.collate_mode if isinstance(spec.collate_mode, Pad) else None
            return functools.partial(self._columns[path].read_batches, pad)
        store, column_path = self._store, get_column_path(self._store.schema, path)
        loader = store.create_row_loader([path])
        get_reader = loader.bind_tables(
            lambda table: create_column_reader(
                table.get_nested_column(column_path), field, spec, allocator, in_tuple, in_dict
            )
        )

        def read_and_copy(group: RowGroup, batch_offsets: list[int]) -> Iterator[Any]:
            table = loader.load_table(rows := store.get_table_rows(group.indices))
            batches = get_reader(table)(table.locate_rows(rows), batch_offsets)
            return (
                batches
                if isinstance(field, TextField)
                else map(functools.partial(to_device, device=group.device), batches)
            )

        return read_and_copy

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        return self._store.resolve_spec(spec)

    def get_fingerprint(self) -> str:
        return self._parent.get_fingerprint()  # type: ignore[no-any-return]

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        return self._parent.get_lengths(path, axis)  # type: ignore[no-any-return]

    def create_length_reader(self, path: KeyPath, axis: int | None = None) -> LengthReader:
        return create_length_reader(self._parent, path, axis)

    @property
    def schema(self) -> Field:
        return self._store.schema

    @property
    def splits(self) -> dict[str, Any]:
        raise TypeError("a view on a device has the rows of one split; select the split first")

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        return DeviceView(apply_operation(self._parent), self.resident_device)

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> "DeviceView":
        is_changed = False

        def replace_and_compare(store: Store) -> Store:
            nonlocal is_changed
            is_changed |= (replacement := replace_store(store)) is not store
            return replacement

        parent = replace_stores(self._parent, replace_and_compare)
        return DeviceView(parent, self.resident_device) if is_changed else self

    def evaluate_expression(self, expression: Any) -> Array:
        return self._parent.evaluate_expression(expression)  # type: ignore[no-any-return]

    def to(self, device: Device) -> Any:
        return self if resolve_device(device) == self.resident_device else DeviceView(self._parent, device)


class _DeviceReader:
    def __init__(self, read_columns: ColumnReader, device: torch.device, max_row_count: int) -> None:
        self._read_columns, self._device, self._max_row_count = read_columns, device, max_row_count

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        max_row_count = min(self._max_row_count, MAX_GROUP_BATCH_COUNT * max(batch_offsets[1], 1))
        groups = iter_batch_groups(indices, batch_offsets, max_row_count)
        return itertools.chain.from_iterable(itertools.starmap(self._read_group, groups))

    @torch.inference_mode(False)  # the mode of one step must not decide the tensors of later ones
    def _read_group(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        batches, engine = (
            self._read_columns(RowGroup(indices, batch_offsets, self._device), batch_offsets),
            get_copy_engine(self._device),
        )
        return follow_current_stream(batches, engine, engine.get_current_stream())

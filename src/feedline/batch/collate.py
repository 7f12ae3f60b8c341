"""Collate samples into one batch, column by column."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from feedline.batch.added_fields import PaddedWithFields, insert_added_fields, reject_added_fields
from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.container import CONTAINER_HANDLER
from feedline.batch.spec import CollateSpec, Pad
from feedline.batch.stacking import (
    SHAPE_MISMATCH_HINT,
    require_equal,
    require_types,
    stack_arrays,
    stack_numbers,
    stack_tensors,
)
from feedline.batch.tensor_collections import collate_tensor_collections, is_tensor_collection
from feedline.batch.variable_length import is_array_like_column, join_rows
from feedline.tree.arrays import ARRAY_TYPES, NUMBER_TYPES
from feedline.tree.errors import (
    MAX_DEPTH,
    MaxDepthError,
    TreeValidationError,
    get_type_name,
    raise_with_path,
    record_error_key,
)
from feedline.tree.nodes import DICT_HANDLER, VALUE_REGISTRY, NodeHandler
from feedline.tree.paths import Fields
from feedline.tree.traversal import LengthMismatchError, NameFormatter, transpose_nodes

# Rows that are already stacked: maps id(rows[0]) to (rows, stacked tensor).
StackedRows = Mapping[int, tuple[Sequence[Any], Tensor]]

_DEFAULT_SPEC = CollateSpec()


def collate(samples: Iterable[Any], *, pad: Any = None, ragged: Fields = (), as_list: Fields = ()) -> Any:
    """Collate `samples` like torch's `default_collate`, with variable-shape fields padded, ragged or listed.

    `pad` is a fill value or `Pad` for every field, or a mapping from field to one. A field is named by
    its key, or by a tuple of keys when nested. A field with the key "labels" is padded with -100 unless
    `pad` names it.
    """
    if isinstance(samples, (Mapping, str, bytes)):
        raise TypeError(f"expected a sequence of samples, found {get_type_name(samples)}")
    has_no_options = pad is None and ragged == () and as_list == ()
    spec = _DEFAULT_SPEC if has_no_options else CollateSpec.from_options(pad, ragged, as_list)
    return Collation().collate_samples(samples if type(samples) is tuple else list(samples), spec)


class Collation:
    """Collates one batch. Errors identify samples by `indices`, or by position if `indices` is None."""

    def __init__(
        self, allocator: Allocator = DEFAULT_ALLOCATOR, indices: Any = None, stacked_rows: StackedRows | None = None
    ) -> None:
        self._allocator = allocator
        self._stacked_rows = stacked_rows
        self._format_name: NameFormatter = lambda index: f"sample {index if indices is None else indices[index]}"

    def collate_samples(self, samples: Sequence[Any], spec: CollateSpec) -> Any:
        if type(samples) is not list and is_tensor_collection(samples):  # the result of TensorDict.__getitems__
            if spec == _DEFAULT_SPEC:
                return samples
            samples = list(samples)
        if not samples:
            raise ValueError("cannot collate an empty batch: at least one sample is required to infer the structure")
        try:
            return reject_added_fields(self.collate_column(samples, spec))
        except Exception as error:
            raise_with_path(error, "batch")

    def collate_column(self, column: Sequence[Any], spec: CollateSpec, remaining_depth: int = MAX_DEPTH) -> Any:
        first = column[0]
        handler = VALUE_REGISTRY[type(first)]
        if spec.children and handler is None:
            spec.check_keys(())
        collate_mode = spec.collate_mode
        if collate_mode is not None:
            if collate_mode == "as_list":
                return list(column)
            if not spec.children and _should_join_rows(column, spec):
                pad = collate_mode if isinstance(collate_mode, Pad) else None
                return join_rows(column, pad, self._format_name, self._allocator)
        if handler is None:
            return self._collate_leaves(column)
        if not remaining_depth:
            raise MaxDepthError
        if handler.parts_handler is not None:
            raise TreeValidationError(
                TypeError, f"a {get_type_name(first)} is already a batch; name the field in as_list"
            )
        if not isinstance(first, (dict, list, tuple)) and is_tensor_collection(first):
            return self._collate_tensor_collections(column, spec, remaining_depth)
        try:
            keys, columns = transpose_nodes(column, handler, self._format_name)
        except LengthMismatchError as error:
            raise TreeValidationError(ValueError, error.reason + SHAPE_MISMATCH_HINT) from None
        if handler is CONTAINER_HANDLER:
            return self._collate_data_containers(first, columns[0], remaining_depth)
        if spec.children:
            spec.check_keys(keys)
        results = []
        for key, children in zip(keys, columns):
            try:
                results.append(self.collate_column(children, spec.get_child(key), remaining_depth - 1))
            except Exception as error:
                record_error_key(error, key, first)
                raise
        return _rebuild_node(handler, first, keys, results, spec)

    def _collate_leaves(self, column: Sequence[Any]) -> Any:
        first = column[0]
        if self._stacked_rows and id(first) in self._stacked_rows:
            rows, stacked_tensor = self._stacked_rows[id(first)]
            if len(rows) == len(column) and all(map(is_, rows, column)):
                return stacked_tensor
        leaf_type: type = type(first)
        if (stack_leaves := _find_stack_function(leaf_type)) is not None:
            return stack_leaves(column, self._format_name, self._allocator)
        if first is None or isinstance(first, (str, bytes)):
            if len(set(map(type, column))) > 1:
                require_types(column, type(None) if first is None else (str, bytes), self._format_name)
            return None if first is None else column
        for cls, collate_fn in default_collate_fn_map.items():  # users register their own types in this map
            if isinstance(first, cls):
                return collate_fn(column, collate_fn_map=default_collate_fn_map)
        if isinstance(first, Sequence):
            return self.collate_column([list(row) for row in column], _DEFAULT_SPEC)
        raise TreeValidationError(
            TypeError, f"{self._format_name(0)} has {get_type_name(first)}; name the field in as_list to keep it"
        )

    def _collate_tensor_collections(self, column: Sequence[Any], spec: CollateSpec, remaining_depth: int) -> Any:
        def collate_child(key: Hashable, children: Sequence[Any]) -> Any:
            try:
                return self.collate_column(children, spec.get_child(key), remaining_depth - 1)
            except Exception as error:
                record_error_key(error, key, column[0])
                raise

        return collate_tensor_collections(column, spec, collate_child, self._format_name)

    def _collate_data_containers(self, first: Any, payloads: Sequence[Any], remaining_depth: int) -> Any:
        result = copy.copy(first)
        if first.cpu_only or not first.stack:
            result.data = list(payloads)
        elif first.pad_dims and all(isinstance(payload, ARRAY_TYPES) and payload.ndim for payload in payloads):
            leading_shapes = [tuple(payload.shape[: -first.pad_dims]) for payload in payloads]
            hint = f"; pad_dims={first.pad_dims} does not pad those axes"
            require_equal(leading_shapes, "leading axes", self._format_name, hint)
            result.data = join_rows(payloads, Pad(first.padding_value), self._format_name, self._allocator)
        else:
            result.data = self.collate_column(payloads, _DEFAULT_SPEC, remaining_depth - 1)
        return result


@functools.lru_cache(maxsize=256)
def _find_stack_function(leaf_type: type) -> Callable[[Sequence[Any], NameFormatter, Allocator], Tensor] | None:
    if issubclass(leaf_type, Tensor):
        return stack_tensors
    if issubclass(leaf_type, np.ndarray):
        return stack_arrays
    return stack_numbers if issubclass(leaf_type, NUMBER_TYPES) else None


def _should_join_rows(column: Sequence[Any], spec: CollateSpec) -> bool:
    if is_array_like_column(column):
        return True
    if not spec.is_explicit or all(row is None for row in column):
        return False
    # A named list is treated as a row, unless it contains fields that can inherit the collate mode.
    first = column[0]
    if isinstance(first, (list, tuple)):
        return not hasattr(first, "_fields") and not any(isinstance(item, Mapping) for item in first)
    is_scalar = isinstance(first, (*NUMBER_TYPES, *ARRAY_TYPES))
    return VALUE_REGISTRY[type(first)] is None and not (is_scalar and isinstance(spec.collate_mode, Pad))


def _rebuild_node(
    handler: NodeHandler, first: Any, keys: Sequence[Hashable], results: list[Any], spec: CollateSpec
) -> Any:
    if (spec.collate_mode or spec.children) and any(type(result) is PaddedWithFields for result in results):
        if not isinstance(first, Mapping):
            list(map(reject_added_fields, results))
        fields = insert_added_fields(dict(zip(keys, results)))
        if isinstance(first, dict):
            return handler.rebuild_node(first, list(fields), list(fields.values()))
        return fields
    if handler is not DICT_HANDLER and isinstance(first, tuple) and not hasattr(first, "_fields"):
        return results  # default_collate converts plain tuples to lists
    return handler.rebuild_node(first, keys, results)

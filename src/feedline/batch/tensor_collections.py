"""Collate `TensorDict` and tensorclass samples, whose `batch_size` must gain the batch dimension.

tensordict is an optional dependency. It is never imported here: if a sample has one of its types, it is loaded.
"""

import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from feedline.batch.added_fields import PaddedWithFields, insert_added_fields, reject_added_fields
from feedline.batch.spec import CollateSpec
from feedline.batch.stacking import SHAPE_MISMATCH_HINT, require_equal, require_types
from feedline.tree.errors import TreeValidationError
from feedline.tree.nodes import DICT_HANDLER
from feedline.tree.traversal import NameFormatter, transpose_nodes

ChildCollator = Callable[[Hashable, Sequence[Any]], Any]


def is_tensor_collection(value: Any) -> bool:
    """Return whether `value` is a `TensorDict` of any class, or a tensorclass instance."""
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and bool(tensordict.is_tensor_collection(type(value)))


def collate_tensor_collections(
    samples: Sequence[Any], spec: CollateSpec, collate_child: ChildCollator, format_name: NameFormatter
) -> Any:
    """Collate `samples` like `torch.stack`, but with `collate_child` applied to each column of tensor entries.

    The result is a plain dict if a field becomes a `Ragged` or a list, which a `TensorDict` cannot contain.
    """
    tensordict = sys.modules["tensordict"]
    first = samples[0]
    is_tensorclass = tensordict.is_tensorclass(first)
    require_types(samples, type(first) if is_tensorclass else tensordict.TensorDictBase, format_name)
    require_equal([sample.batch_dims for sample in samples], "batch_dims", format_name)
    nodes = [sample._tensordict for sample in samples] if is_tensorclass else samples
    is_lazy = any(isinstance(node, tensordict.LazyStackedTensorDict) for node in nodes)
    if tensordict.is_non_tensor(first) or (is_lazy and spec == CollateSpec()):
        # The members of a lazy stack may differ in keys and shapes, which only another lazy stack can represent.
        require_equal([sample.batch_size for sample in samples], "batch_size", format_name, SHAPE_MISMATCH_HINT)
        return torch.stack(list(samples))
    if is_lazy and any(getattr(node, "_has_exclusive_keys", False) for node in nodes):
        raise TreeValidationError(
            ValueError, "pad, ragged and as_list require all members of a LazyStackedTensorDict to have the same keys"
        )

    keys, columns = transpose_nodes([dict(node.items()) for node in nodes], DICT_HANDLER, format_name)
    spec.check_keys(keys)
    fields: dict[Hashable, Any] = {}
    non_tensor_columns = {}
    for key, column in zip(keys, columns):
        if all(map(tensordict.is_non_tensor, column)):
            fields[key] = non_tensor_columns[key] = column
        elif all(map(_is_unbatched, column)):
            if not all(entry is column[0] or torch.equal(entry, column[0]) for entry in column):
                raise TreeValidationError(ValueError, f"the UnbatchedTensor {key!r} must be equal in all samples")
            fields[key] = column[0]
        else:
            fields[key] = collate_child(key, column)
    has_added_fields = any(type(field) is PaddedWithFields for field in fields.values())
    if is_tensorclass:
        require_equal([sample._non_tensordict for sample in samples], "non-tensor attributes", format_name)
        for field in fields.values():
            reject_added_fields(field)
    insert_added_fields(fields)

    tensor_fields = [field for key, field in fields.items() if key not in non_tensor_columns]
    if not all(isinstance(field, torch.Tensor) or is_tensor_collection(field) for field in tensor_fields):
        return fields | {key: list(map(_unwrap_non_tensor, column)) for key, column in non_tensor_columns.items()}
    # Sizes and masks may have no axes that correspond to the samples' own batch dimensions.
    sample_shape = () if has_added_fields else _infer_sample_shape(nodes, tensor_fields)
    if not all(_can_stack_non_tensors(column, sample_shape) for column in non_tensor_columns.values()):
        sample_shape = ()
    for key, column in non_tensor_columns.items():
        fields[key] = _stack_non_tensors(column, sample_shape)

    batch = _create_empty_batch(nodes, sample_shape)
    for key, field in fields.items():
        batch.set(key, field)
    return type(first)._from_tensordict(batch, dict(first._non_tensordict)) if is_tensorclass else batch


def _infer_sample_shape(nodes: Sequence[Any], tensor_fields: list[Any]) -> tuple[int, ...]:
    """Return the samples' `batch_size` after padding, up to the first dimension on which the fields disagree."""
    batch_dims = nodes[0].batch_dims
    shapes = [field.shape[1 : 1 + batch_dims] for field in tensor_fields if not _is_unbatched(field)]
    if not shapes:
        return tuple(map(max, zip(*(node.batch_size for node in nodes))))
    return tuple(sizes[0] for sizes in itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes)))


def _create_empty_batch(nodes: Sequence[Any], sample_shape: tuple[int, ...]) -> Any:
    """Return a `TensorDict` without entries, with the device and dimension names that all `nodes` share."""
    tensordict = sys.modules["tensordict"]
    first = nodes[0]
    cls = type(first) if isinstance(first, tensordict.TensorDict) else tensordict.TensorDict
    device = first.device if all(node.device == first.device for node in nodes) else None
    names = first.names[: len(sample_shape)]
    has_names = any(names) and all(node.names == first.names for node in nodes)
    return cls({}, batch_size=(len(nodes), *sample_shape), device=device, names=[None, *names] if has_names else None)


def _is_unbatched(entry: Any) -> bool:
    return isinstance(entry, getattr(sys.modules["tensordict"], "UnbatchedTensor", ()))


def _is_non_tensor_stack(entry: Any) -> bool:
    return isinstance(entry, sys.modules["tensordict"].NonTensorStack)


def _unwrap_non_tensor(entry: Any) -> Any:
    return entry.tolist() if _is_non_tensor_stack(entry) else entry.data


def _can_stack_non_tensors(column: Sequence[Any], sample_shape: tuple[int, ...]) -> bool:
    """A single value broadcasts to any shape. A `NonTensorStack` has one value per element and cannot be padded."""
    return all(entry.batch_size[: len(sample_shape)] == sample_shape for entry in column if _is_non_tensor_stack(entry))


def _stack_non_tensors(column: Sequence[Any], sample_shape: tuple[int, ...]) -> Any:
    shapes = {entry.batch_size for entry in column}
    if len(shapes) > 1 or shapes.pop()[: len(sample_shape)] != sample_shape:
        non_tensor_type = sys.modules["tensordict"].NonTensorData
        column = [
            entry
            if sample_shape and _is_non_tensor_stack(entry)
            else non_tensor_type(_unwrap_non_tensor(entry), batch_size=sample_shape)
            for entry in column
        ]
    return torch.stack(list(column))

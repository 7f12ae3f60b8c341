"""The loader's `dtype` option."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from feedline.batch.accelerators import supports_dtype
from feedline.tree.errors import KeyPath, format_path
from feedline.tree.nodes import VALUE_REGISTRY
from feedline.tree.paths import parse_key_path
from feedline.tree.traversal import TreeMapper


@dataclasses.dataclass(frozen=True)
class BatchCast:
    """Casts the field at each path. The empty path is the whole batch, in which only leaves of its kind are cast."""

    dtypes: dict[KeyPath, torch.dtype]
    device: torch.device | None = None

    def __call__(self, batch: Any) -> Any:
        return self._cast_node(batch, (), False)

    def cast_unsupported(self, batch: Any) -> Any:
        """Cast the leaves that could not be copied to the device as they are. The rest are cheaper to cast there."""
        if self.device is None or supports_dtype(self.device, torch.float64):
            return batch
        return self._cast_node(batch, (), True)

    def _cast_node(self, node: Any, path: KeyPath, only_unsupported: bool) -> Any:
        def cast_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or (
                only_unsupported and supports_dtype(self.device or leaf.device, leaf.dtype)
            ):
                return leaf
            prefix = next((path[:depth] for depth in range(len(path), -1, -1) if path[:depth] in self.dtypes), None)
            return leaf if prefix is None else _cast_tensor(leaf, self.dtypes[prefix], prefix)

        named_keys = {name[len(path)] for name in self.dtypes if name[: len(path)] == path and name != path}
        if not named_keys:
            return TreeMapper(cast_leaf)(node, "batch")
        handler = VALUE_REGISTRY[type(node)]
        keys, children = ((), ()) if handler is None else handler.flatten_node(node)
        if handler is None or not named_keys <= set(keys):
            missing_path = format_path("batch", (*path, next(key for key in named_keys if key not in keys)))
            raise ValueError(f"dtype names {missing_path}, but the available fields are {list(keys)}")
        children = [self._cast_node(child, (*path, key), only_unsupported) for key, child in zip(keys, children)]
        return handler.rebuild_node(node, keys, children)


def _cast_tensor(tensor: Tensor, dtype: torch.dtype, path: KeyPath) -> Tensor:
    source = tensor.dtype
    if source.is_floating_point and dtype.is_floating_point:
        return tensor.to(dtype)
    if _is_integer(source) and _is_integer(dtype):
        source_range, target_range = torch.iinfo(source), torch.iinfo(dtype)
        is_exact = target_range.min <= source_range.min and source_range.max <= target_range.max
        return tensor.to(dtype) if path or is_exact else tensor
    if path and not torch.can_cast(source, dtype):
        raise ValueError(f"dtype={dtype} cannot represent {format_path('batch', path)}, which has {source}")
    return tensor.to(dtype) if path else tensor


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def create_batch_cast(dtype: Any, device: torch.device | None = None) -> BatchCast | None:
    if dtype is None:
        return None
    dtypes: dict[Any, Any] = (
        {parse_key_path(name): each for name, each in dtype.items()} if isinstance(dtype, Mapping) else {(): dtype}
    )
    if not all(isinstance(each, torch.dtype) for each in dtypes.values()):
        raise TypeError(f"dtype must be a torch.dtype, or a mapping from field to one; found {dtype!r}")
    return BatchCast(dtypes, device)

"""Copy each incoming sample into a few plain types, because a source may reuse its dicts and buffers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.tree.arrays import (
    ARRAY_TYPES,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    create_leaf_type_error,
    get_torch_dtype,
    nested_numbers_to_array,
    to_storage_array,
)
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError
from feedline.tree.nodes import DICT_HANDLER, LIST_HANDLER, TUPLE_HANDLER, NodeHandler, NodeRegistry, find_base_class
from feedline.tree.traversal import TreeMapper

# The approximate memory that a Python object uses in addition to its data.
_OBJECT_OVERHEAD_BYTES = 120
_NUMPY_SCALAR_TYPES = frozenset(dtype.type for dtype in TORCH_DTYPES)


@dataclasses.dataclass(slots=True)
class TypedArray:
    """An array whose torch dtype NumPy lacks, or one that was converted from Python numbers."""

    array: Array
    dtype: torch.dtype
    is_python: bool = False


def _rebuild_list(node: Any, keys: Any, children: list[Any]) -> Any:
    """JSON has no tuples, so a list that mixes text with numbers, such as [0, 4, "CITY"], is one."""
    types = set(map(type, children))
    return tuple(children) if str in types and not types.isdisjoint((int, float, bool)) else children


_LIST_HANDLER = NodeHandler(LIST_HANDLER.flatten_node, _rebuild_list)


def _get_plain_handler(cls: type, handler: NodeHandler) -> NodeHandler | None:
    if handler.get_metadata is not None or handler.parts_handler is not None:
        return None  # the node has state besides its children, which a store cannot represent
    if issubclass(cls, Sequence) and not issubclass(cls, Mapping):
        return TUPLE_HANDLER if issubclass(cls, tuple) else _LIST_HANDLER
    return handler if handler is DICT_HANDLER else NodeHandler(handler.flatten_node, DICT_HANDLER.rebuild_node)


_PLAIN_NODE_REGISTRY = NodeRegistry(_get_plain_handler)


def _convert_list(numbers: list[Any]) -> Array | None:
    try:
        return nested_numbers_to_array(numbers)
    except TreeValidationError:
        if set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < 2**64:
            return np.array(numbers, np.uint64)
        raise


class SampleCopier:
    """Copies samples into snapshots: trees of dicts, tuples, lists, arrays, `TypedArray`s, Python scalars and None.

    `byte_count` accumulates the estimated size of the snapshots. A PIL image becomes the bytes of a file, which need
    no compression if its short side exceeds `resize`.
    """

    def __init__(self, resize: int | None = None) -> None:
        self.byte_count, self._resize = 0, resize
        self._converted_list: Array | None = None
        self._mapper = TreeMapper(self._copy_leaf, _PLAIN_NODE_REGISTRY, is_leaf=self._is_numeric_list)

    def copy_sample(self, sample: Any, sample_index: int) -> Any:
        self.byte_count += _OBJECT_OVERHEAD_BYTES
        return self._mapper(sample, f"sample {sample_index}")

    def _is_numeric_list(self, node: Any) -> bool:
        self.byte_count += _OBJECT_OVERHEAD_BYTES
        self._converted_list = _convert_list(node) if isinstance(node, list) else None
        return self._converted_list is not None and self._converted_list.size > 0

    def _copy_leaf(self, leaf: Any) -> Any:
        cls = type(leaf)
        if cls is np.ndarray and leaf.dtype in TORCH_DTYPES:
            self.byte_count += _OBJECT_OVERHEAD_BYTES + leaf.nbytes
            return leaf.copy()
        self.byte_count += _OBJECT_OVERHEAD_BYTES
        if cls is int or cls is float or cls is bool or leaf is None:
            return leaf
        if cls in _NUMPY_SCALAR_TYPES:
            return np.array(leaf)
        if isinstance(leaf, (str, bytes, bytearray)):
            self.byte_count += len(leaf) * (4 if isinstance(leaf, str) and not leaf.isascii() else 1)
            return str.__str__(leaf) if isinstance(leaf, str) else bytes(leaf)
        if isinstance(leaf, list):
            assert self._converted_list is not None
            self.byte_count += self._converted_list.nbytes
            return TypedArray(self._converted_list, get_torch_dtype(self._converted_list.dtype), is_python=True)
        if isinstance(leaf, (*ARRAY_TYPES, np.generic)):
            array, dtype = to_storage_array(leaf)
            self.byte_count += array.nbytes
            return array.copy() if dtype in NUMPY_DTYPES else TypedArray(array.copy(), dtype)
        number_type: Any
        for number_type in (int, float, complex):
            if isinstance(leaf, number_type):
                return number_type(leaf)
        if find_base_class(cls, "PIL", "Image"):
            return self._copy_leaf(self._encode_image(leaf))
        raise create_leaf_type_error(
            leaf, "a tensor, array, number, str, bytes, PIL image or None, in dicts, tuples and lists"
        )

    def _encode_image(self, image: Any) -> bytes:
        from feedline.images.encoding import encode_image  # it imports Pillow

        try:
            return encode_image(image, is_temporary=self._resize is not None and min(image.size) > self._resize)
        except Exception as error:  # Pillow raises many types for a corrupt or closed file
            origin = f" from {image.filename}" if getattr(image, "filename", None) else ""
            reason = str(error) or "its file is closed; call load on the image before that"
            raise TreeValidationError(ValueError, f"cannot store the PIL image{origin}: {reason}") from None

"""Move a tree to a device."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from feedline.batch import accelerators, ragged
from feedline.batch.container import CONTAINER_HANDLER
from feedline.batch.flat import FlatLayout
from feedline.batch.padding import is_plain_tensor
from feedline.tree.arrays import LARGE_BUFFER_BYTES, is_dense
from feedline.tree.nodes import PART_REGISTRY, VALUE_REGISTRY, NodeHandler, NodeRegistry
from feedline.tree.rebuild import get_attributes, rebuild_object
from feedline.tree.traversal import TreeMapper, get_leaves

Device = str | int | torch.device
# Maps id(source) to (source, copy). A container may create new tensors on every access, so the entry keeps a
# reference to the source to prevent reuse of its id.
CopyCache = dict[int, tuple[Tensor, Tensor]]

_CONTAINER_TRANSFER_HANDLER = NodeHandler(
    lambda node: ((), ()) if node.cpu_only else CONTAINER_HANDLER.flatten_node(node), rebuild_object
)
_SCALAR_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


def _select_transfer_handler(cls: type, handler: NodeHandler) -> NodeHandler | None:
    if handler is CONTAINER_HANDLER:
        return _CONTAINER_TRANSFER_HANDLER
    if handler.parts_handler is ragged.RAGGED_PARTS_HANDLER:
        return handler.parts_handler
    # DI-treetensor forwards every tensor method, but fails on trees that have non-tensor leaves.
    has_to_method = any(callable(vars(base).get("to")) for base in cls.__mro__) and not hasattr(cls, "_detach")
    return None if has_to_method and not issubclass(cls, Mapping) else handler


TRANSFER_REGISTRY = NodeRegistry(_select_transfer_handler)


def resolve_device(device: Device) -> torch.device:
    """Return `device` as `Tensor.device` reports it, with the index of an accelerator filled in."""
    if device is None:
        raise TypeError("a device is required, found None")
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"device={device} was requested, but torch sees no GPU")
    if device.index is None and accelerators.is_accelerator(device):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def to_device(
    tree: Any, device: Device, ignore_keys: Collection[Hashable] = (), *, dtype: torch.dtype | None = None
) -> Any:
    """Move every tensor, and every object with a `to` method. `dtype` casts floating tensors only."""
    device = resolve_device(device)
    copies: CopyCache = {}
    if accelerators.has_streams(device):
        small_tensors = get_small_host_tensors(tree, ignore_keys)
        copies = copy_coalesced(small_tensors, device) if len(small_tensors) > 2 else {}
    return TreeMapper(_create_leaf_mover(device, dtype, copies), registry=TRANSFER_REGISTRY, ignore_keys=ignore_keys)(
        tree
    )


def is_host_tensor(leaf: Any) -> bool:
    return type(leaf) is Tensor and is_plain_tensor(leaf) and is_dense(leaf)


def get_small_host_tensors(tree: Any, ignore_keys: Collection[Hashable] = ()) -> list[Tensor]:
    leaves = get_leaves(tree, registry=TRANSFER_REGISTRY, ignore_keys=ignore_keys)
    tensor_by_id = {id(leaf): leaf for leaf in leaves if is_host_tensor(leaf)}
    return [leaf for leaf in tensor_by_id.values() if leaf.nbytes < LARGE_BUFFER_BYTES and leaf.is_contiguous()]


def copy_coalesced(tensors: Sequence[Tensor], device: torch.device) -> CopyCache:
    """Copy host tensors to `device` in one transfer."""
    if not tensors:
        return {}
    layout = FlatLayout.from_tensors(tensors)
    staging_buffer = torch.empty(layout.size, dtype=torch.uint8, device="cpu")
    device_buffer = accelerators.upload_tensor(layout.pack_tensors(tensors, staging_buffer), device)
    return dict(zip(map(id, tensors), zip(tensors, layout.unpack_copies(device_buffer))))


def is_movable(leaf: Any) -> bool:
    return type(leaf) not in _SCALAR_TYPES and not isinstance(leaf, type) and callable(getattr(leaf, "to", None))


def move_leaf(leaf: Any, device: torch.device) -> Any:
    if not is_movable(leaf):
        return leaf
    target = leaf if isinstance(leaf, (Tensor, torch.nn.Module)) else _copy_with_containers(leaf)
    result = target.to(device)
    return target if result is None else result


def _create_leaf_mover(device: torch.device, dtype: torch.dtype | None, copies: CopyCache) -> Callable[[Any], Any]:
    to_host = device.type == "cpu"

    def move_or_find_leaf(leaf: Any) -> Any:
        if type(leaf) is not Tensor:
            return move_leaf(leaf, device)
        if (moved := copies.get(id(leaf))) is not None:
            return moved[1]
        if leaf.is_cpu if to_host else leaf.device == device:
            return leaf
        return (
            leaf.to(device)
            if dtype is None or accelerators.supports_dtype(device, leaf.dtype)
            else cast_leaf(leaf).to(device)
        )

    def cast_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module) or (isinstance(leaf, Tensor) and leaf.is_floating_point()):
            return leaf.to(dtype)
        return leaf

    def move_and_cast_leaf(leaf: Any) -> Any:
        moved = move_or_find_leaf(leaf)
        return cast_leaf(moved) if VALUE_REGISTRY[type(moved)] is None else TreeMapper(cast_leaf)(moved)

    return move_or_find_leaf if dtype is None else move_and_cast_leaf


def _copy_with_containers(leaf: Any) -> Any:
    """Shallow-copy `leaf` and its dict and list attributes, so that an in-place `to` does not mutate the input."""
    clone = copy.copy(leaf)
    for name, value in get_attributes(clone).items() if clone is not leaf else ():
        if type(value) in (dict, list):
            object.__setattr__(clone, name, value.copy())
    return clone


def pin_tree(tree: Any) -> Any:
    """Return `tree` with its host tensors, and objects that have a `pin_memory` method, in pinned memory."""

    def pin_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.pin_memory() if leaf.is_cpu else leaf
        return leaf.pin_memory() if callable(getattr(type(leaf), "pin_memory", None)) else leaf

    def has_pin_memory_method(node: Any) -> bool:
        return not isinstance(node, Mapping) and any("pin_memory" in vars(base) for base in type(node).__mro__)

    return TreeMapper(pin_leaf, is_leaf=has_pin_memory_method)(tree, "batch")


def record_stream(batch: Any, stream: Any) -> None:
    """Prevent reuse of the GPU memory of `batch` until the work queued on `stream` completes."""
    pending, visited_ids = [batch], set()
    while pending:
        for leaf in get_leaves(pending.pop(), registry=PART_REGISTRY):
            if isinstance(leaf, Tensor):
                for component in _get_dense_components(leaf) if accelerators.has_streams(leaf.device) else ():
                    component.record_stream(stream)
            elif callable(getattr(type(leaf), "to", None)) and id(leaf) not in visited_ids:
                visited_ids.add(id(leaf))  # moved by its own `to`, so its tensors are among its attributes
                pending.append(get_attributes(leaf))


def _get_dense_components(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.jagged:
        return [tensor.values(), tensor.offsets()]  # type: ignore[attr-defined]
    return [tensor.values()] if tensor.is_nested else [tensor]

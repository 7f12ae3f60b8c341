"""Conversions that wait until a tensor is on its device, so that the narrower form crosses the bus."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from feedline.tree.traversal import TreeMapper


@dataclasses.dataclass
class DeviceConversion:
    """Stands for `convert(tensor)` in a batch on its way to a device."""

    tensor: Tensor
    convert: Callable[[Tensor], Tensor]


def apply_conversions(batch: Any) -> Any:
    def convert_leaf(leaf: Any) -> Any:
        return leaf.convert(leaf.tensor) if type(leaf) is DeviceConversion else leaf

    return TreeMapper(convert_leaf, is_leaf=lambda node: type(node) is DeviceConversion)(batch, "batch")

"""Split a tensor on a device into separate allocations, so that keeping one part does not keep the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor


def split_rows(tensor: Tensor, row_counts: Sequence[int]) -> list[Tensor]:
    row_shape, dtype, device = tuple(tensor.shape[1:]), tensor.dtype, tensor.device
    create_empty = torch.empty
    parts = [create_empty(row_count, *row_shape, dtype=dtype, device=device) for row_count in row_counts]
    # With `out`, CUDA copies all parts in one kernel. The meta device has no values, and would loop in Python.
    if tensor.numel() and not tensor.is_meta:
        torch.split_with_sizes_copy(tensor, row_counts, out=parts)
    return parts


def view_as_shape(flat_tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Torch parses separate sizes three times as fast as a tuple of them."""
    return flat_tensor if len(shape) == 1 else flat_tensor.view(*shape) if shape else flat_tensor.view(())

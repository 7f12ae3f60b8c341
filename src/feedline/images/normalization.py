"""Convert `uint8` images to normalized floats, on any device."""

import dataclasses
import functools

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Normalization:
    """Computes `(pixels / 255 - mean) / std` for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: torch.dtype

    def __call__(self, pixels: Tensor, out: Tensor | None = None) -> Tensor:
        scale, shift = _create_coefficients(self, pixels.device)
        if out is not None and out.dtype == scale.dtype:
            return out.copy_(pixels).mul_(scale).add_(shift)
        result = pixels.to(scale.dtype).mul_(scale).add_(shift)  # a 16-bit type would round after each operation
        return result.to(self.dtype) if out is None else out.copy_(result)


@functools.cache
def _create_coefficients(normalization: Normalization, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = [(1 / (255 * std), -mean / std) for mean, std in zip(normalization.mean, normalization.std)]
    table = torch.tensor(rows, dtype=torch.promote_types(normalization.dtype, torch.float32), device=device)
    return table[:, 0, None, None], table[:, 1, None, None]

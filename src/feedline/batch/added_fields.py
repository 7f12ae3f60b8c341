"""The sizes and masks that `Pad` adds beside a padded field."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.batch.padding import create_mask
from feedline.batch.spec import Pad
from feedline.tree.errors import TreeValidationError


class PaddedWithFields(NamedTuple):
    """A padded field, and the tensors that its parent dict stores under `pad.added_keys`."""

    padded: torch.Tensor
    pad: Pad
    tensors: list[torch.Tensor]


def attach_fields(padded: torch.Tensor, pad: Pad, shapes: Sequence[Any]) -> torch.Tensor | PaddedWithFields:
    if not pad.added_keys:
        return padded
    sizes, tensors = np.array(shapes, np.int64).reshape(len(padded), padded.ndim - 1), []
    if pad.sizes is not None:
        tensors.append(torch.from_numpy(sizes.reshape(-1) if padded.ndim == 2 else sizes))
    if pad.mask is not None:
        axes = pad.resolve_axes(padded.ndim - 1)
        mask, *other_masks = (create_mask(sizes[:, axis], padded.shape[axis + 1], pad.side) for axis in axes)
        for other_mask in other_masks:
            mask = mask[..., None] & np.expand_dims(other_mask, tuple(range(1, mask.ndim)))
        tensors.append(torch.from_numpy(mask.astype(np.int64)).to(padded.device))
    return PaddedWithFields(padded, pad, tensors)


def insert_added_fields(fields: dict[Hashable, Any]) -> dict[Hashable, Any]:
    for key, field in list(fields.items()):
        if type(field) is PaddedWithFields:
            fields[key] = field.padded
            for (option, added_key), tensor in zip(field.pad.added_keys.items(), field.tensors):
                if added_key in fields:
                    raise create_collision_error(option, added_key, key)
                fields[added_key] = tensor
    return fields


def create_collision_error(option: str, added_key: Hashable, key: Hashable) -> TreeValidationError:
    return TreeValidationError(
        ValueError,
        f"{option}={added_key!r} of the field {key!r} collides with an existing key; "
        "pass pad as a mapping in which each field has its own key",
    )


def reject_added_keys(pad: Pad) -> None:
    for option, key in pad.added_keys.items():
        raise TreeValidationError(ValueError, f"{option}={key!r} requires the padded field to be in a dict")


def reject_added_fields(result: Any) -> Any:
    if type(result) is PaddedWithFields:
        reject_added_keys(result.pad)
    return result

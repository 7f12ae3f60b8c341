"""The per-field collation specification that `pad`, `ragged` and `as_list` define."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Literal

import torch

from feedline.tree.arrays import NUMBER_TYPES, STORAGE_DTYPES
from feedline.tree.errors import KeyPath, TreeValidationError, format_path
from feedline.tree.paths import Fields, parse_key_path, parse_key_paths

# The default `ignore_index` of torch's losses.
IGNORED_LABEL = -100


class DefaultLabelFill(int):
    """Marks `IGNORED_LABEL` as a default rather than a user's fill value, so that a dtype error can say so."""


@dataclasses.dataclass(frozen=True)
class Pad:
    """Padding options for a field.

    `multiple_of` rounds up `axis`, or, as a tuple, each of the leading axes. `length` is a fixed size for `axis`; a
    longer sample is an error. `sizes` and `mask` are keys under which the field's parent dict receives the unpadded
    sizes, and an int64 mask over `axis` that is 0 for padding. `axis` is an axis of one sample, or a tuple of them.
    `dtype` converts the field before it is filled.
    """

    value: Any = 0
    side: Literal["left", "right"] = "right"
    multiple_of: int | tuple[int, ...] = 1
    sizes: Hashable | None = None
    length: int | None = None
    mask: Hashable | None = None
    axis: int | tuple[int, ...] = 0
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, NUMBER_TYPES):
            raise TypeError(f"a fill value must be a number, found {self.value!r}")
        if self.side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", found {self.side!r}')
        if not self.multiples or not all(isinstance(multiple, int) and multiple > 0 for multiple in self.multiples):
            raise ValueError(f"multiple_of must be positive integers, found {self.multiple_of!r}")
        if not self.axes or not all(type(axis) is int for axis in self.axes):
            raise TypeError(f"axis must be an integer or a tuple of integers, found {self.axis!r}")
        if self.length is not None:
            if isinstance(self.length, bool) or not isinstance(self.length, numbers.Integral) or self.length < 1:
                raise ValueError(f"length must be a positive integer or None, found {self.length!r}")
            object.__setattr__(self, "length", int(self.length))
        if isinstance(self.mask, bool) or not isinstance(self.mask, Hashable):
            raise TypeError(f'mask must be a key for the mask, such as "attention_mask", found {self.mask!r}')
        if self.dtype is not None and self.dtype not in STORAGE_DTYPES:
            raise TypeError(f"dtype must be a torch dtype or None, found {self.dtype!r}")

    @property
    def is_fill_only(self) -> bool:
        has_options = self.added_keys or self.length is not None or self.dtype is not None
        return self.multiple_of == 1 and not has_options

    @property
    def has_fixed_other_axes(self) -> bool:
        """Whether only `axis` may be padded, because `length` or `mask` would not account for another."""
        return self.length is not None or self.mask is not None

    @functools.cached_property
    def added_keys(self) -> dict[str, Hashable]:
        """The keys that the field's parent receives, by the name of their option."""
        return {name: key for name, key in (("sizes", self.sizes), ("mask", self.mask)) if key is not None}

    @functools.cached_property
    def multiples(self) -> tuple[int, ...]:
        return self.multiple_of if isinstance(self.multiple_of, tuple) else (self.multiple_of,)

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        return self.axis if isinstance(self.axis, tuple) else (self.axis,)

    def resolve_axes(self, rank: int) -> list[int]:
        """Return `axis` as ascending indices into the shape of a sample with `rank` axes."""
        if not all(-rank <= axis < rank for axis in self.axes):
            raise TreeValidationError(ValueError, f"axis={self.axis} is out of range for samples with {rank} axes")
        return sorted({axis % rank for axis in self.axes})


CollateMode = Pad | Literal["ragged", "as_list"] | None


@dataclasses.dataclass
class CollateSpec:
    """The collate mode of one field, and the specs of its children."""

    collate_mode: CollateMode = None
    # Whether an option names this field. If so, `collate_mode` is mandatory; an inherited mode applies where valid.
    is_explicit: bool = False
    children: dict[Hashable, "CollateSpec"] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_options(cls, pad: Any = None, ragged: Fields = (), as_list: Fields = ()) -> "CollateSpec":
        root = cls()
        requested_modes: list[tuple[KeyPath, CollateMode]] = []
        if isinstance(pad, Mapping):
            requested_modes += [(parse_key_path(name), normalize_pad(fill)) for name, fill in pad.items()]
        elif pad is not None:
            root.collate_mode = normalize_pad(pad)
        requested_modes += [(path, "ragged") for path in parse_key_paths(ragged)]
        requested_modes += [(path, "as_list") for path in parse_key_paths(as_list)]
        for path, collate_mode in sorted(requested_modes, key=lambda entry: len(entry[0])):
            node = root
            for key in path:
                node = node.children.setdefault(key, cls(node._get_inherited_mode(key)))
            if node.is_explicit and node.collate_mode != collate_mode:
                raise ValueError(f"{format_path('batch', path)} is named by more than one of pad, ragged and as_list")
            node.collate_mode, node.is_explicit = collate_mode, True
        return root

    def get_child(self, key: Hashable) -> "CollateSpec":
        """Return the spec of the field `key`: its own if an option names it, and otherwise an inherited one."""
        if key in self.children:
            return self.children[key]
        if self.is_explicit or self.children or (self.collate_mode is not None and key == "labels"):
            return CollateSpec(self._get_inherited_mode(key))
        return self

    def get_batch_child(self, key: Hashable) -> "CollateSpec":
        """Like `get_child`, for a key of the collated batch, which may be that of a mask."""
        for pad in (self.collate_mode, *(child.collate_mode for child in self.children.values())):
            if isinstance(pad, Pad) and pad.mask is not None and pad.mask == key:
                return CollateSpec(Pad(0, pad.side))
        return self.get_child(key)

    def _get_inherited_mode(self, key: Hashable) -> CollateMode:
        # An inherited fill value such as 0 is a valid class index, so a loss would include the padding.
        # The inherited mask key is that of the inputs.
        if key == "labels" and isinstance(self.collate_mode, Pad):
            return dataclasses.replace(self.collate_mode, value=DefaultLabelFill(IGNORED_LABEL), mask=None)
        return self.collate_mode

    def check_keys(self, keys: Collection[Hashable]) -> None:
        for key in self.children:
            if key not in keys:
                detail = f"the available fields are {list(keys)}" if keys else "this node has no fields"
                raise TreeValidationError(ValueError, f"pad, ragged or as_list names the field {key!r}, but {detail}")

    def only_stacks_fixed_shapes(self) -> bool:
        """Return whether fixed-shape fields are stacked unchanged: the spec sets at most a default fill value."""
        collate_mode = self.collate_mode
        is_stackable = collate_mode is None or (
            isinstance(collate_mode, Pad) and collate_mode.is_fill_only and not self.is_explicit
        )
        return is_stackable and all(child.only_stacks_fixed_shapes() for child in self.children.values())

    def get_named_keys(self) -> set[Hashable]:
        return {*self.children, *(key for child in self.children.values() for key in child.get_named_keys())}


def normalize_pad(fill: Any) -> Pad:
    return fill if isinstance(fill, Pad) else Pad(fill)

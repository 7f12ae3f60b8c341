"""Decide which fields `resize` applies to, and refuse those that it would make wrong."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from feedline.images.pillow import open_with_pillow
from feedline.storage.blocks import ResizeOptions
from feedline.storage.buffers import get_list_items
from feedline.storage.errors import InputError
from feedline.storage.layout import Chunk
from feedline.storage.schema import Field, ListField, NumericField, RecordField, TextField
from feedline.tree.errors import KeyPath, format_path

# The number of values in each chunk that decide whether a field of bytes holds images.
_PROBED_VALUE_COUNT = 16
_MASK_WORDS = r"mask|seg|segmentation|annotation|label|depth|trimap"
_COORDINATE_WORDS = r"b?box|bndbox|keypoint|landmark|polygon|segmentation|width|height|area|[xy]m(in|ax)"
_IMAGE_OPTION, _MASK_OPTION = "image_fields (--image-field)", "mask_fields (--mask-field)"


class ImageFields:
    """The fields to resize. A path names no list index, and no `bytes` key of a Hugging Face record."""

    def __init__(self, options: ResizeOptions) -> None:
        self._options = options
        self._is_mask = dict.fromkeys(options.image_paths, False) | dict.fromkeys(options.mask_paths, True)
        self._detected_path: KeyPath | None = None
        self._binary_paths: dict[KeyPath, None] = {}

    def __len__(self) -> int:
        return len(self._is_mask)

    def select_paths(self, chunk: Chunk) -> dict[KeyPath, bool]:
        """Return whether each field of `chunk` that is to be resized holds masks."""
        leaves = list(_iter_leaves(chunk.field, chunk.array, ()))
        columns = {path: array for path, field, array in leaves if is_binary(field)}
        self._binary_paths |= dict.fromkeys(columns)
        if not self._options.image_paths:
            for path, array in columns.items():
                if path not in self._is_mask and _holds_images(array):
                    self._add_detected_path(path)
            if self._detected_path is not None:
                self._reject_coordinates([(path, field) for path, field, _ in leaves if path not in self._is_mask])
        return {path: is_mask for path, is_mask in self._is_mask.items() if path in columns}

    def check_all_found(self) -> None:
        names = ", ".join(map(_format_name, self._binary_paths)) or "none"
        for path in self._is_mask:
            if path not in self._binary_paths:
                raise InputError(f"resize expects bytes in {_format_name(path)}; the fields of bytes are: {names}")
        if not self._is_mask:
            raise InputError(
                "resize found no field of encoded images or PIL images; it does not apply to arrays or to paths. "
                f"The fields of bytes are: {names}"
            )

    def _add_detected_path(self, path: KeyPath) -> None:
        if self._detected_path is not None:
            reason = f"{_format_name(self._detected_path)} and {_format_name(path)} both hold images"
        elif _has_word(path[-1:], _MASK_WORDS):
            reason = f"{_format_name(path)} may hold masks"
        else:
            self._detected_path, self._is_mask[path] = path, False
            return
        raise InputError(
            f"{reason}, and resize would blend the values of a mask; list pictures in {_IMAGE_OPTION}, and masks or "
            f"depth maps in {_MASK_OPTION}"
        )

    def _reject_coordinates(self, leaves: list[tuple[KeyPath, Field]]) -> None:
        assert self._detected_path is not None
        if paths := [path for path, field in leaves if self._may_depend_on_size(path, field)]:
            raise InputError(
                f"{', '.join(map(_format_name, paths))} may be measured in pixels of "
                f"{_format_name(self._detected_path)}, and resize changes only the images; to resize them anyway, "
                f"name their field in {_IMAGE_OPTION}"
            )

    def _may_depend_on_size(self, path: KeyPath, field: Field) -> bool:
        shape = field.shape or () if isinstance(field, NumericField) else ()
        is_pixel_grid = sum(size is None or size > self._options.short_side for size in shape) > 1
        return is_pixel_grid or _has_word(path, _COORDINATE_WORDS)


def is_binary(field: Field) -> bool:
    return isinstance(field, TextField) and field.is_binary


def get_child_path(field: RecordField, path: KeyPath, key: Any) -> KeyPath:
    return path if key == "bytes" and field.fields.keys() == {"bytes", "path"} else (*path, key)


def _iter_leaves(field: Field, array: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Field, Any]]:
    if isinstance(field, RecordField):
        for key, child, values in zip(field, field.fields.values(), array.flatten() if field else ()):
            yield from _iter_leaves(child, values, get_child_path(field, path, key))
    elif isinstance(field, ListField):
        yield from _iter_leaves(field.item_field, get_list_items(array), path)
    else:
        yield path, field, array


def _holds_images(array: Any) -> bool:
    for value in (array.drop_null() if array.null_count else array)[:_PROBED_VALUE_COUNT]:
        with contextlib.suppress(Exception):  # Pillow's parsers raise many types
            open_with_pillow(value.as_py())
            return True
    return False


def _has_word(path: KeyPath, pattern: str) -> bool:
    """Words end at punctuation and at capital letters, and may be plural."""
    words = (word.lower() for key in path for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(key)))
    return any(re.fullmatch(f"({pattern})(e?s)?", word) for word in words)


def _format_name(path: KeyPath) -> str:
    return format_path("sample", path)

"""Render a grid of thumbnails from an image field."""

import functools
import math
import operator
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from feedline.cli.fields import format_field_name, parse_field_name
from feedline.cli.image_fields import convert_to_image, find_image_field, sample_field_values
from feedline.cli.terminal import escape_unprintable
from feedline.storage.errors import InputError, wrap_input_errors
from feedline.storage.schema import iter_leaf_fields
from feedline.storage.store import Store
from feedline.tree.errors import KeyPath

_MAX_COLUMNS = 8
_THUMBNAIL_SIZE, _CAPTION_HEIGHT, _MARGIN = 128, 18, 6
# The first of these fields that the store has provides the captions.
_CAPTION_FIELDS = "class_name", "label", "labels", "class", "cls", "target", "y"


def save_preview(
    store: Store, output_path: Path, field_name: str | None, *, augment: bool, image_size: int
) -> dict[str, Any]:
    if field_name is not None:
        path = parse_field_name(field_name)
    elif (image_path := find_image_field(store, includes_arrays=not augment)) is not None:
        path = image_path
    else:
        names = [format_field_name(path) for path, _ in iter_leaf_fields(store.schema)]
        requirement = "encoded images" if augment else "encoded images, or of arrays with 2 or 3 axes"
        raise InputError(f"--preview requires a field of {requirement}; none of {names} qualifies")
    captions = _read_captions(store)
    thumbnails: dict[int, Image.Image | None] = {}
    for index, value in sample_field_values(store, path):
        with wrap_input_errors(f"the field {format_field_name(path)} of sample {index}"):
            if augment and value is not None:
                value = _augment_image(store, path, index, image_size)
            thumbnails[index] = None if value is None else _create_thumbnail(convert_to_image(value, _THUMBNAIL_SIZE))
    if not thumbnails:
        raise InputError(f"the split {store.split!r} has no samples to preview")
    grid = _render_grid([(image, f"{index}  {captions.get(index, '')}") for index, image in thumbnails.items()])
    with wrap_input_errors(output_path):
        grid.save(output_path)
    return {
        "file": str(output_path),
        "split": store.split,
        "field": format_field_name(path),
        "indices": list(thumbnails),
    }


def _augment_image(store: Store, path: KeyPath, index: int, image_size: int) -> Any:
    sample = store.decode_images(path, size=image_size, crop="random", flip=True)[index]
    return functools.reduce(operator.getitem, path, sample).permute(1, 2, 0)


def _read_captions(store: Store) -> dict[int, Any]:
    fields = dict(iter_leaf_fields(store.schema))
    path: KeyPath | None = next(((key,) for key in _CAPTION_FIELDS if (key,) in fields), None)
    path = path or next((path for path, field in fields.items() if field.class_names), None)
    if path is None:
        return {}
    class_names = dict(enumerate(fields[path].class_names or ()))
    values = {index: value for index, value in sample_field_values(store, path) if not getattr(value, "ndim", 0)}
    values = {index: value.item() if isinstance(value, torch.Tensor) else value for index, value in values.items()}
    return {index: class_names.get(value, value) if class_names else value for index, value in values.items()}


def _create_thumbnail(image: Image.Image) -> Image.Image:
    scale = _THUMBNAIL_SIZE / max(image.size)
    width, height = (max(round(size * scale), 1) for size in image.size)
    # Nearest-neighbor upscaling shows the stored pixel values.
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return image.convert("RGBA").resize((width, height), resampling)


def _load_font() -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)  # Pillow's own font has only Latin letters
    except OSError:
        return ImageFont.load_default(12)


def _render_grid(cells: list[tuple[Image.Image | None, str]]) -> Image.Image:
    column_count = min(len(cells), _MAX_COLUMNS)
    row_count = math.ceil(len(cells) / column_count)
    column_width, row_height = _THUMBNAIL_SIZE + _MARGIN, _THUMBNAIL_SIZE + _CAPTION_HEIGHT + _MARGIN
    grid = Image.new("RGB", (_MARGIN + column_count * column_width, _MARGIN + row_count * row_height), "white")
    font = _load_font()
    for index, (image, caption) in enumerate(cells):
        # Each cell is a separate image, which clips a long caption.
        cell = Image.new("RGB", (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE + _CAPTION_HEIGHT), "#e8e8e8")
        if image is not None:
            cell.paste(image, ((_THUMBNAIL_SIZE - image.width) // 2, (_THUMBNAIL_SIZE - image.height) // 2), image)
        ImageDraw.Draw(cell).text((3, _THUMBNAIL_SIZE + 2), escape_unprintable(caption[:60]), "black", font)
        row, column = divmod(index, column_count)
        grid.paste(cell, (_MARGIN + column * column_width, _MARGIN + row * row_height))
    return grid

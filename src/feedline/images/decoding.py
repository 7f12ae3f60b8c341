"""Choose the decoder of an image by its content."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feedline.images.jpeg import JPEG_SIGNATURE, open_jpeg
from feedline.images.pillow import PillowImage
from feedline.images.pixels import EncodedImage
from feedline.images.png import PNG_SIGNATURE, open_png
from feedline.tree.errors import get_type_name


def read_image_bytes(value: Any) -> bytes:
    """`value` is a file's content or path, or Hugging Face's record of the two."""
    if type(value) is bytes:
        return value
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, (str, os.PathLike)):
        if not Path(value).is_file():  # reading a device or a pipe might never end
            raise FileNotFoundError(f"there is no file {str(value)!r:.300}")
        return Path(value).read_bytes()
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"expected the bytes or the path of an image file, found {get_type_name(value)}")
    return bytes(value)


def open_image(data: bytes) -> EncodedImage:
    if data.startswith(JPEG_SIGNATURE):
        return open_jpeg(data) or PillowImage(data)
    return (open_png(data) if data.startswith(PNG_SIGNATURE) else None) or PillowImage(data)


def check_image(data: bytes) -> None:
    """Raise the error that decoding `data` would, at the least cost. Pixels that have no RGB form are valid."""
    if isinstance(image := open_image(data), PillowImage):
        image.image.load()
    else:
        image.decode_pixels(max_reduction=8)

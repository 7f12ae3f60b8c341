"""Store a Pillow image as the bytes of a file, without loss."""

import io
import os
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from feedline.images.decoding import check_image
from feedline.images.pillow import get_orientation, open_with_pillow

_PNG_MODES = frozenset({"1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"})
_TIFF_MODES = frozenset({"CMYK", "F", "I", "I;16L", "LAB", "PA", "RGBX", "YCbCr"})


def encode_image(image: Image.Image, is_temporary: bool = False) -> bytes:
    """Return the file that `image` was opened from, if it still has that content, or else a lossless encoding.

    With `is_temporary`, the result is about to be decoded again, so compression would be wasted.
    """
    try:
        data = _read_source_file(image)
        is_unmodified = bool(data) and _has_same_content(image, data)
    except (OSError, ValueError, SyntaxError):  # if `image` itself is corrupt, encoding it raises
        is_unmodified = False
    if not is_unmodified:
        return encode_losslessly(image, is_temporary)
    check_image(data)
    return data


def encode_losslessly(image: Image.Image, is_temporary: bool = False) -> bytes:
    if image.mode not in _PNG_MODES | _TIFF_MODES:
        raise ValueError(f"no image format has the mode {image.mode!r}; call convert on the image, or store an array")
    if not image.width or not image.height:
        raise ValueError(f"expected an image with at least one pixel, found the size {image.size}")
    image, buffer = copy_pixels(image), io.BytesIO()
    options: dict[str, Any] = {"exif": image.getexif()} if image.getexif() else {}
    if is_temporary and image.mode in ("L", "RGB") and not options and not image.has_transparency_data:
        image.save(buffer, "PPM")
    elif image.mode in _PNG_MODES:
        if image.mode == "P":
            _extend_palette(image)
        image.save(buffer, "PNG", compress_level=1, **options)
    else:
        image.save(buffer, "TIFF", compression="tiff_adobe_deflate" if image.mode != "YCbCr" else None, **options)
    return buffer.getvalue()


def copy_pixels(image: Image.Image) -> Image.Image:
    """Return a copy whose only metadata is what decides its appearance: transparency and orientation."""
    copy = image.copy()  # first, because loading a TIFF applies and removes its orientation
    copy.info = {key: value for key, value in image.info.items() if key == "transparency"}
    if (orientation := get_orientation(image)) != 1:
        copy.getexif()[ExifTags.Base.Orientation] = orientation
    return copy


def _extend_palette(image: Any) -> None:
    """Pillow would truncate an index that is beyond the palette, such as a mask's 255. It displays as black."""
    mode = image.palette.mode if image.palette else "RGB"
    values = image.getpalette(mode) or []
    missing_count = image.getextrema()[1] + 1 - len(values) // len(mode)
    if missing_count > 0:
        image.putpalette(values + [0, 0, 0, 255][: len(mode)] * missing_count, mode)


def _read_source_file(image: Image.Image) -> bytes:
    if (file := getattr(image, "fp", None)) is None:
        path = Path(os.fsdecode(getattr(image, "filename", "")))
        return path.read_bytes() if path.is_file() else b""
    position = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(position)
    return data


def _has_same_content(image: Any, data: bytes) -> bool:
    """Pillow does not record changes in place, and a file may be replaced, so the two are compared."""
    original: Any = open_with_pillow(data)
    # A JPEG that still has the file's list of tiles has no pixels yet that could have been changed.
    is_unloaded = original.format == "JPEG" and image.fp is not None and image.tile == original.tile
    has_same_pixels = is_unloaded or image.tobytes() == original.tobytes()
    return has_same_pixels and _describe_image(image) == _describe_image(original)


def _describe_image(image: Image.Image) -> tuple[Any, ...]:
    palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
    return image.mode, image.size, palette, image.info.get("transparency"), get_orientation(image)

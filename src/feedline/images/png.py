"""Decode a plain PNG without Pillow's file parser, which takes longer than the pixels of a small image."""

import struct
import zlib

from PIL import Image

from feedline.images.pillow import convert_to_rgb
from feedline.images.pixels import Pixels, check_pixel_count

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
# The width, the height, the bits of a sample, the color type, and the three methods, which are 0 without interlacing.
_HEADER = struct.Struct(">IIBB3s4x")
_CHUNK = struct.Struct(">I4s")
_MODES = {0: "L", 2: "RGB", 6: "RGBA"}
# Chunks that affect neither the pixels nor the orientation.
_IGNORED_CHUNKS = frozenset({b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"bKGD", b"sBIT", b"tIME"})


def open_png(data: bytes) -> "PngImage | None":
    """Return None unless `data` is a complete 8-bit PNG without a palette, interlacing or metadata."""
    offset, parts = len(PNG_SIGNATURE) + _HEADER.size, []
    while offset + _CHUNK.size <= len(data):
        length, name = _CHUNK.unpack_from(data, offset)
        start, offset = offset + _CHUNK.size, offset + _CHUNK.size + length + 4
        if name == b"IDAT" and offset <= len(data):
            parts.append(data[start : offset - 4])
            if zlib.crc32(parts[-1], zlib.crc32(name)) != int.from_bytes(data[offset - 4 : offset]):
                raise ValueError(f"the PNG is corrupt: the checksum of its pixel data at byte {start} does not match")
        elif name == b"IEND":
            width, height, bit_count, color_type, methods = _HEADER.unpack_from(data, len(PNG_SIGNATURE))
            is_plain = width and height and bit_count == 8 and color_type in _MODES and methods == b"\0\0\0"
            return PngImage(b"".join(parts), (width, height), _MODES[color_type]) if is_plain else None
        elif name not in _IGNORED_CHUNKS:
            break
    return None


class PngImage:
    def __init__(self, compressed_rows: bytes, size: tuple[int, int], mode: str) -> None:
        check_pixel_count(*size)
        self._compressed_rows, self.size, self._mode = compressed_rows, size, mode

    def decode_pixels(self, max_reduction: float = 1, row_count: int | None = None) -> Pixels:
        size = self.size[0], row_count or self.size[1]
        return Pixels(convert_to_rgb(Image.frombytes(self._mode, size, self._compressed_rows, "zip", self._mode)))

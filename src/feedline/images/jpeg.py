"""Decode a JPEG with libjpeg-turbo, at a reduced size and without the rows below a crop."""

import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from feedline.images.pillow import PillowImage, convert_to_rgb, get_orientation, open_with_pillow
from feedline.images.pixels import Pixels, check_pixel_count, orient_pixels, orient_size

JPEG_SIGNATURE = b"\xff\xd8\xff"
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
_START_OF_SCAN, _RESTART_INTERVAL, _METADATA = 0xDA, 0xDD, 0xE1
_SEGMENT = struct.Struct(">BBH")
# The bits of a sample, the height, the width and the number of components.
_FRAME = struct.Struct(">BHHB")
# Chroma is interpolated between rows, so the last rows of a shortened image differ from those of the whole one.
_CONTEXT_ROW_COUNT = 4
_MAX_REPAIR_COUNT = 16
# Below this, two of the library's scaling factors can give the same size.
_MIN_REDUCED_SIDE = 8
# libjpeg's warnings after which it fills the rest of the image with gray. Pillow ignores them.
_DATA_LOSS_WARNING = re.compile("Corrupt JPEG data: (premature end|bad|found marker)")
# What it reports after it has decoded all the rows that the header declares, if more follow.
_UNREAD_ROWS_WARNING = "extraneous bytes before marker 0xd9"


class _Header(NamedTuple):
    # The file without stray bytes between its segments, whose warning would hide any later one.
    data: bytes
    component_count: int
    frame_offset: int
    width: int
    height: int
    has_metadata: bool
    can_stop_early: bool


def _parse_header(data: bytes) -> _Header | None:
    """Return None unless `data` is a well-formed 8-bit JPEG."""
    offset, frame_offset, repair_count, markers = 2, 0, 0, set()
    while _START_OF_SCAN not in markers:
        if offset + _SEGMENT.size + _FRAME.size > len(data):
            return None
        prefix, marker, length = _SEGMENT.unpack_from(data, offset)
        if prefix != 0xFF or marker == 0xFF:
            if (marker_offset := data.find(b"\xff", offset + 1)) < 0 or (
                repair_count := repair_count + 1
            ) > _MAX_REPAIR_COUNT:
                return None
            data = data[:offset] + data[marker_offset:]
            continue
        if marker in _SEQUENTIAL_FRAMES or marker == _PROGRESSIVE_FRAME:
            frame_offset = offset + _SEGMENT.size
        markers.add(marker)
        offset += 2 + length
    bit_count, height, width, component_count = _FRAME.unpack_from(data, frame_offset)
    if not (frame_offset and height and width and bit_count == 8 and component_count in (1, 3, 4)):
        return None
    can_stop_early = _PROGRESSIVE_FRAME not in markers and _RESTART_INTERVAL not in markers
    return _Header(data, component_count, frame_offset, width, height, _METADATA in markers, can_stop_early)


def open_jpeg(data: bytes) -> "JpegImage | None":
    header = _parse_header(data)
    return None if header is None else JpegImage(header.data, header)


class JpegImage:
    def __init__(self, data: bytes, header: _Header) -> None:
        check_pixel_count(header.width, header.height)
        self._data, self._header = data, header
        self._orientation = get_orientation(open_with_pillow(data)) if header.has_metadata else 1
        self.size = orient_size((header.width, header.height), self._orientation)

    def decode_pixels(self, max_reduction: float = 1, row_count: int | None = None) -> Pixels:
        header, data = self._header, self._data
        max_reduction = min(max_reduction, min(self.size) / _MIN_REDUCED_SIDE)
        reduction = 8 if max_reduction >= 8 else 4 if max_reduction >= 4 else 2 if max_reduction >= 2 else 1
        height = header.height
        if row_count is not None and header.can_stop_early and self._orientation == 1:
            height = min(row_count + _CONTEXT_ROW_COUNT * reduction, height)
        if height < header.height:  # the library cannot crop, but it stops at the height that the header declares
            data = bytearray(data)  # type: ignore[assignment]
            struct.pack_into(">H", data, header.frame_offset + 1, height)
        array = np.empty(
            (-(-height // reduction), -(-header.width // reduction), max(header.component_count, 3)), np.uint8
        )
        try:
            colorspace = "CMYK" if header.component_count == 4 else "RGB"
            simplejpeg.decode_jpeg(data, colorspace, min_height=array.shape[0], min_width=array.shape[1], buffer=array)
        except ValueError as error:
            if _DATA_LOSS_WARNING.search(str(error)):
                raise
            if height == header.height or not str(error).endswith(_UNREAD_ROWS_WARNING):
                return PillowImage(self._data).decode_pixels()  # it accepts harmless irregularities, and no truncation
        if header.component_count == 4:  # JPEG stores these inverted
            array = convert_to_rgb(Image.frombytes("CMYK", array.shape[1::-1], array.data, "raw", "CMYK;I"))
        return orient_pixels(array, reduction, self.size, self._orientation)

"""The header and description of an encoded tree, which need no torch. docs/formats.md specifies the format."""

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from feedline.tree.dtype_names import Array

VERSION = 1
MAGIC = b"FDLN"
# Magic, version, checksum of all subsequent bytes, size of the description, size of the whole buffer.
HEADER = struct.Struct("<4sIQQQ")
CHECKSUM_START = 16
_DATA_ALIGNMENT = 64


def get_data_offset(description_size: int) -> int:
    return -(-(HEADER.size + description_size) // _DATA_ALIGNMENT) * _DATA_ALIGNMENT


def allocate_envelope(
    structure: Any, dtypes: Sequence[str] = (), shapes: Sequence[Any] = (), data_size: int = 0
) -> tuple[Array, Array]:
    """Return a buffer with a header and description but no checksum, and a view of its uninitialized tensor data."""
    description = json.dumps([structure, dtypes, shapes], separators=(",", ":"), check_circular=False).encode()
    data_offset = get_data_offset(len(description))
    byte_array = np.empty(data_offset + data_size, np.uint8)
    header = HEADER.pack(MAGIC, VERSION, 0, len(description), len(byte_array)) + description
    byte_array.data[:data_offset] = header.ljust(data_offset, b"\0")
    return byte_array, byte_array[data_offset:]


def compute_envelope_checksum(byte_array: Array) -> int:
    return xxhash.xxh3_64_intdigest(byte_array[CHECKSUM_START:].data)


def write_envelope_checksum(byte_array: Array) -> None:
    struct.pack_into("<Q", byte_array.data, 8, compute_envelope_checksum(byte_array))

"""Digests by which a replay, or another rank's stream, is recognized as the same. Checkpoints store them."""

import io
import pickle
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from feedline.tree.arrays import is_dense, to_storage_array

_SCALAR_TYPES = frozenset({int, float, bool, complex, str, type(None)})
_MAX_DEPTH = 32
# An array is represented by its start and end, so that a digest costs far less than collation.
_ARRAY_EDGE_BYTES = 1 << 15


def compute_sample_digest(sample: Any) -> int:
    """Return 63 bits that depend on the values in `sample`, and not on the process that holds it."""
    parts: list[Any] = []
    _append_parts(sample, parts, _MAX_DEPTH)
    return xxhash.xxh3_64_intdigest(b"\0".join(parts)) >> 1


def extend_digest(digest: int, values: Any) -> int:
    """Return the digest of a sequence of items, from that of the earlier ones and the next item."""
    try:
        data = struct.pack(f"<{len(values)}q", *values)  # the usual item is a list of indices
    except (TypeError, struct.error):
        data = compute_sample_digest(values).to_bytes(8, "little")
    return xxhash.xxh3_64_intdigest(data, digest) >> 1


def _append_parts(value: Any, parts: list[Any], depth: int) -> None:
    if type(value) in _SCALAR_TYPES:
        parts.append(ascii(value).encode())
    elif type(value) is dict and depth:
        for child in value.values():
            _append_parts(child, parts, depth - 1)
    elif isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        if value.nbytes <= 2 * _ARRAY_EDGE_BYTES:
            parts.append(value.tobytes())
        else:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            middle = data[:: len(data) // 1024 | 1].tobytes()
            parts += data[:_ARRAY_EDGE_BYTES].data, middle, data[-_ARRAY_EDGE_BYTES:].data
    elif isinstance(value, torch.Tensor) and is_dense(value):
        _append_parts(to_storage_array(value.as_subclass(torch.Tensor))[0], parts, depth)
    elif isinstance(value, bytes):
        parts.append(value)
    elif not depth:
        parts.append(b"...")
    elif isinstance(value, (list, tuple)) and set(map(type, value)) <= _SCALAR_TYPES:
        parts.append(ascii(list(value)).encode())
    elif isinstance(value, (list, tuple, Mapping)):
        for child in value if isinstance(value, (list, tuple)) else value.values():
            _append_parts(child, parts, depth - 1)
    elif isinstance(value, (set, frozenset)):  # their order differs between processes
        _append_parts(sorted(map(compute_sample_digest, value)), parts, depth - 1)
    else:
        parts.append(_pickle_by_value(value))


class _ValuePickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A tensor's pickle holds its address, and a set's depends on the process's string hashes.
        is_unstable = isinstance(value, (set, frozenset)) or (isinstance(value, torch.Tensor) and is_dense(value))
        return compute_sample_digest(value) if is_unstable else None


def _pickle_by_value(value: Any) -> bytes:
    pickler = _ValuePickler(stream := io.BytesIO(), protocol=4)
    pickler.fast = True  # without a memo, it does not matter which equal strings are one object
    try:
        pickler.dump(value.to_dense() if isinstance(value, torch.Tensor) else value)
    except Exception:  # an open file, say, which a collate_fn may still accept
        return type(value).__qualname__.encode()
    return stream.getvalue()

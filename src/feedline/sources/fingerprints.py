"""Digests that identify data. Manifests and checkpoints store them, so their values must not change."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xxhash

from feedline.batch.allocators import ALIGNMENT
from feedline.batch.codec import encode
from feedline.tree.dtype_names import Array
from feedline.tree.envelope import CHECKSUM_START, HEADER, allocate_envelope


def compute_digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(encode(parts).numpy().data)


def compute_mapped_digest(text: str, number: int, *arrays: Array) -> str:
    """Return `compute_digest` of the arguments without copying the 1-D `arrays`, whose dtypes must be grouped."""
    structure = ["tuple", [text, ["int", hex(number)], *[["array"]] * len(arrays)]]
    header = allocate_envelope(structure, [each.dtype.name for each in arrays], [each.shape for each in arrays])[0]
    buffers = [header]
    for _, group in itertools.groupby(arrays, lambda array: array.dtype):
        buffers += group
        buffers.append(np.zeros(-sum(buffer.nbytes for buffer in buffers) % ALIGNMENT, np.uint8))
    magic, version, _, description_size, _ = HEADER.unpack_from(header.data)
    size = sum(buffer.nbytes for buffer in buffers)
    HEADER.pack_into(header.data, 0, magic, version, 0, description_size, size)
    checksum = hash_buffers(xxhash.xxh3_64(), [header[CHECKSUM_START:], *buffers[1:]]).intdigest()
    HEADER.pack_into(header.data, 0, magic, version, checksum, description_size, size)
    return str(hash_buffers(xxhash.xxh3_128(), buffers).hexdigest())


def hash_buffers(hasher: Any, buffers: Iterable[Array]) -> Any:
    for buffer in buffers:
        hasher.update(buffer.data)
    return hasher


def compute_sampled_digest(read_sample: Callable[[int], Any], size: int) -> str:
    """Return a digest of `size` and 32 evenly spaced samples, for data that has no checksums."""
    indices = np.unique(np.linspace(0, size - 1, min(size, 32)).astype(np.int64)).tolist()
    return compute_digest(size, *(compute_digest(read_sample(index)) for index in indices))

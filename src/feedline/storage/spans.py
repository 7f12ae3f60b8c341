"""Copy many spans of memory, of any sizes, with a few NumPy calls."""

import functools
import itertools

import numpy as np

from feedline.batch.row_selection import view_as_blocks
from feedline.storage.addresses import slice_memory
from feedline.tree.dtype_names import Array

# A span of 2**10 bytes or more is copied by its own call, whose overhead is then less than the cost of the copy.
_LARGE_SPAN_BITS = 10
_MIN_VECTORIZED_SPAN_COUNT = 256
# Above any user-space address, and small enough that NumPy accepts a view with items of 2**9 bytes.
_ADDRESS_LIMIT = 2**51


def _get_address_space() -> memoryview:
    return slice_memory([0], [_ADDRESS_LIMIT])[0]


@functools.cache
def _get_address_space_blocks(block_bytes: int) -> Array:
    return view_as_blocks(_get_address_space(), block_bytes)


def copy_spans(output: Array, offsets: Array, addresses: Array, byte_counts: Array) -> None:
    """Copy `byte_counts[i]` bytes from the bounds-checked `addresses[i]` to byte `offsets[i]` of `output`."""
    buffer = output.reshape(-1).view(np.uint8).data
    if len(offsets) >= _MIN_VECTORIZED_SPAN_COUNT:
        # A span of 2**k to 2**(k + 1) bytes is its first 2**k bytes and its last 2**k bytes, which overlap.
        bit_lengths = np.minimum(np.frexp(byte_counts)[1], _LARGE_SPAN_BITS + 1).astype(np.uint8)
        order = bit_lengths.argsort(kind="stable")
        offsets, addresses, byte_counts, bit_lengths = (
            column[order] for column in (offsets, addresses, byte_counts, bit_lengths)
        )
        bounds = np.searchsorted(bit_lengths, np.arange(1, _LARGE_SPAN_BITS + 2, dtype=np.uint8)).tolist()
        for exponent, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                block_bytes = 1 << exponent
                source, target = _get_address_space_blocks(block_bytes), view_as_blocks(buffer, block_bytes)
                tail_offsets = byte_counts[start:stop] - block_bytes
                target[offsets[start:stop]] = source[addresses[start:stop]]
                target[offsets[start:stop] + tail_offsets] = source[addresses[start:stop] + tail_offsets]
        offsets, addresses, byte_counts = offsets[bounds[-1] :], addresses[bounds[-1] :], byte_counts[bounds[-1] :]
    address_space = _get_address_space()
    for offset, address, byte_count in zip(offsets.tolist(), addresses.tolist(), byte_counts.tolist()):
        buffer[offset : offset + byte_count] = address_space[address : address + byte_count]

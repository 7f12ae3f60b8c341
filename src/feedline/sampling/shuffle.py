"""A keyed permutation that needs no table. Checkpoints depend on its exact output."""

import hashlib
import math

import numpy as np

from feedline.tree.dtype_names import Array

# A Feistel network mixes poorly when its halves are tiny, so small ranges are sorted by hash instead.
_SORT_LIMIT = 4096
_ROUNDS = 6
# As arrays, because converting a Python integer costs as much as the operation on a small block.
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER, _MIXING_SHIFT, _HALF_SHIFT = (
    np.array(value, np.uint32) for value in (0x9E3779B1, 0x85EBCA6B, 15, 16)
)


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def permute_positions(positions: Array, size: int, key: int) -> Array:
    """Return the values at `positions` of the permutation of `range(size)` that `key` selects."""
    if size <= _SORT_LIMIT:
        return np.argsort(hash_indices(np.arange(size, dtype=np.uint64), key))[positions]
    digest = hashlib.blake2b(key.to_bytes(8, "little"), digest_size=4 * _ROUNDS).digest()
    round_keys = np.frombuffer(digest, "<u4")
    row_count = math.isqrt(size - 1) + 1
    column_count = -(-size // row_count)
    result = _apply_feistel(positions, row_count, column_count, round_keys)
    # The grid has a few cells beyond `size`. Cycle walking maps them back into range.
    outside = np.flatnonzero(result >= size)
    while len(outside):
        result[outside] = _apply_feistel(result[outside], row_count, column_count, round_keys)
        outside = outside[result[outside] >= size]
    return result


def hash_indices(indices: Array, key: int) -> Array:
    """Return SplitMix64 hashes of `uint64` indices. The function is a bijection, so sorting them has no ties."""
    hashes = indices * 0x9E3779B97F4A7C15 + key
    hashes = (hashes ^ (hashes >> 30)) * 0xBF58476D1CE4E5B9
    hashes = (hashes ^ (hashes >> 27)) * 0x94D049BB133111EB
    mixed: Array = hashes ^ (hashes >> 31)
    return mixed


def _apply_feistel(cells: Array, row_count: int, column_count: int, round_keys: Array) -> Array:
    quotient = cells // column_count
    left, right = quotient.astype(np.uint32), (cells - quotient * column_count).astype(np.uint32)
    weak_bits = max(24 - row_count.bit_length(), 1)  # the low bits of a product are poorly mixed
    shift, *moduli = (np.array(value, np.uint32) for value in (weak_bits, row_count, column_count))
    for round_index, round_key in enumerate(round_keys):
        modulus = moduli[round_index % 2]
        mixed = right + round_key
        mixed *= _FIRST_MULTIPLIER
        mixed ^= mixed >> _MIXING_SHIFT
        mixed *= _SECOND_MULTIPLIER
        mixed >>= shift
        mixed += left
        mixed -= mixed // modulus * modulus  # NumPy vectorizes // by a scalar, but not %
        left, right = right, mixed
    permuted: Array = left.astype(np.int64) * column_count + right
    return permuted


class RangePermutations:
    """One keyed permutation of `range(size)` for each of `sizes`, which are from 1 to 2**31."""

    def __init__(self, sizes: Array, keys: Array) -> None:
        row_counts = np.ceil(np.sqrt(sizes))
        columns = sizes, row_counts, np.ceil(sizes / row_counts), keys >> 32
        self._parameters = np.stack([column.astype(np.uint32) for column in columns])

    def permute_positions(self, range_indices: Array, positions: Array) -> Array:
        """Return the value at each of `positions`, in the permutation that `range_indices` selects for it."""
        parameters = self._parameters.take(range_indices, 1)
        result = self._apply_feistel(positions.astype(np.uint32), parameters)
        outside = np.flatnonzero(result >= parameters[0])
        while len(outside):
            result[outside] = self._apply_feistel(result[outside], parameters[:, outside])
            outside = outside[result[outside] >= parameters[0, outside]]
        return result

    @staticmethod
    def _apply_feistel(cells: Array, parameters: Array) -> Array:
        _, row_counts, column_counts, keys = parameters
        left = cells // column_counts
        right = cells - left * column_counts
        for moduli in (row_counts, column_counts) * 2:
            keys = keys * _SECOND_MULTIPLIER + _FIRST_MULTIPLIER
            mixed = right + keys
            mixed *= _FIRST_MULTIPLIER
            mixed ^= mixed >> _MIXING_SHIFT
            mixed *= _SECOND_MULTIPLIER
            mixed >>= _HALF_SHIFT
            mixed *= moduli
            mixed >>= _HALF_SHIFT
            mixed += left
            left, right = right, np.minimum(mixed, mixed - moduli)  # the difference wraps around if it is negative
        permuted: Array = left * column_counts + right
        return permuted

"""Summarize the rows that a rank writes, so that ranks can be compared without exchanging them."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from feedline.storage.layout import Chunk
from feedline.storage.schema import Field, RecordField
from feedline.tree.dtype_names import Array

_SKETCH_SIZE = 256
_MIN_UNIQUE_FRACTION = 0.9
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ValueSketch:
    """The smallest hashes of some values, with their counts. It is a uniform sample of the distinct values."""

    def __init__(self) -> None:
        self.hashes: Array = np.empty(0, np.uint64)
        self.counts: Array = np.empty(0)

    def add_hashes(self, hashes: Array, counts: Array | None = None) -> None:
        if counts is None:
            is_full = len(self.hashes) == _SKETCH_SIZE
            hashes, counts = np.unique(hashes[hashes <= self.hashes[-1]] if is_full else hashes, return_counts=True)
        hashes, indices = np.unique(np.concatenate([self.hashes, hashes[:_SKETCH_SIZE]]), return_inverse=True)
        totals = np.bincount(indices, np.concatenate([self.counts, counts[:_SKETCH_SIZE]]))
        self.hashes, self.counts = hashes[:_SKETCH_SIZE], totals[:_SKETCH_SIZE]

    @property
    def is_unique(self) -> bool:
        """Whether nearly all values occur once, so that another part of the same data would share few of them."""
        return bool(np.mean(self.counts == 1) >= _MIN_UNIQUE_FRACTION)

    def estimate_overlap(self, other: Self) -> float:
        """Return the shared fraction of the distinct values of the side that has more."""
        sample = np.union1d(self.hashes, other.hashes)[:_SKETCH_SIZE]
        is_own, is_other = np.isin(sample, self.hashes), np.isin(sample, other.hashes)
        return float((is_own & is_other).sum() / max(is_own.sum(), is_other.sum()))


class RowSketch:
    """Independent of the order of the rows, and of their division into chunks."""

    def __init__(self) -> None:
        self.row_count = self.digest = 0
        self.rows = ValueSketch()
        self.columns: dict[tuple[str, ...], ValueSketch] = {}
        # The columns of integers or text, which can name a row or its rank.
        self.identifier_paths: set[tuple[str, ...]] = set()

    def add_chunk(self, chunk: Chunk) -> None:
        row_hashes = np.zeros(len(chunk.array), np.uint64)
        for path, column in _iter_columns(chunk.field, chunk.array):
            hashes = _hash_values(column)
            self.columns.setdefault(path, ValueSketch()).add_hashes(hashes)
            row_hashes += mix_bits(hashes ^ np.uint64(xxhash.xxh3_64_intdigest(ascii(path).encode())))
            if pa.types.is_integer(column.type) or pa.types.is_large_string(column.type):
                self.identifier_paths.add(path)
        row_hashes = mix_bits(row_hashes)
        self.rows.add_hashes(row_hashes)
        self._add_totals(len(row_hashes), int(row_hashes.sum()))

    def add_sketch(self, other: Self) -> None:
        self.rows.add_hashes(other.rows.hashes, other.rows.counts)
        for path, column in other.columns.items():
            self.columns.setdefault(path, ValueSketch()).add_hashes(column.hashes, column.counts)
        self.identifier_paths |= other.identifier_paths
        self._add_totals(other.row_count, other.digest)

    def _add_totals(self, row_count: int, digest: int) -> None:
        self.row_count += row_count
        self.digest = (self.digest + digest) % 2**64


def _iter_columns(field: Field, array: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(field, RecordField) and field.fields:
        for (name, child), column in zip(field.fields.items(), array.flatten(), strict=True):
            yield from _iter_columns(child, column, (*path, name))
    else:
        yield path, array


def mix_bits(values: Array) -> Array:
    for _ in range(2):
        values = values * _MULTIPLIER
        values ^= values >> np.uint64(32)
    return values


def _hash_values(array: Any) -> Array:
    """Return a hash of each value, which is 0 for a null."""
    hashes = np.zeros(len(array), np.uint64)
    if array.null_count == len(array) or pa.types.is_boolean(array.type):  # a boolean stands for an empty record
        return hashes
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            hashes = mix_bits(hashes + _hash_values(child))
    elif pa.types.is_primitive(array.type):
        hashes = mix_bits(_view_bits(array).astype(np.uint64) + _MULTIPLIER)
    else:
        data, offsets = _get_byte_ranges(array)
        values = map(data.__getitem__, map(slice, offsets[:-1].tolist(), offsets[1:].tolist()))
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64, len(array))
    return hashes * array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else hashes


def _view_bits(array: Any) -> Array:
    return np.frombuffer(array.buffers()[1] or b"", f"u{array.type.byte_width}")[array.offset :][: len(array)]


def _get_byte_ranges(array: Any) -> tuple[memoryview, Array]:
    """Return bytes that represent the lists or strings in `array`, and the offset of each."""
    if pa.types.is_fixed_size_list(array.type):
        offsets = (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    else:
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
    if not pa.types.is_nested(array.type):
        return memoryview(array.buffers()[2] or b""), offsets
    items, offsets = array.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0]
    if pa.types.is_fixed_size_list(items.type) and not items.null_count:
        data, item_offsets = _get_byte_ranges(items)
        return data, item_offsets[offsets]
    is_number = pa.types.is_integer(items.type) or pa.types.is_floating(items.type)
    values = _view_bits(items) if is_number and not items.null_count else _hash_values(items)
    return values.view(np.uint8).data, offsets * values.itemsize

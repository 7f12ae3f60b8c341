"""The plan of `pack`, computed from blocks of lengths. A large one is a mapped file that all ranks share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import xxhash

from feedline.sampling.packing import RowPatterns, iter_repeats
from feedline.sampling.ranges import get_index_dtype
from feedline.sources.fingerprints import compute_mapped_digest
from feedline.sources.lengths import LengthReader, iter_length_blocks
from feedline.storage.array_cache import ArraySpecs, allocate_arrays, load_cached_arrays
from feedline.tree.dtype_names import Array

OverflowMode = Literal["split", "truncate", "drop", "error"]

# Increment this when the arrays for the same lengths change.
_CACHE_VERSION = 1
_MAX_UNCACHED_SEGMENTS = 1 << 22
_ASSIGNMENT_BLOCK_SIZE = 1 << 18


class PackPlan:
    """Row `i` has a segment of each of `sample_indices[row_offsets[i] : row_offsets[i + 1]]`.

    The first `len(part_indices)` rows have one segment, from token `part_indices[i] * length` of its sample. Any other
    segment is the last `sample_length % length` tokens of its sample.
    """

    def __init__(self, read_lengths: LengthReader, sample_count: int, length: int, overflow: OverflowMode) -> None:
        self._sample_count, self._length, self.overflow = sample_count, length, overflow
        self._fingerprints: dict[str, str] = {}
        self._count_segments(read_lengths)
        self._load_arrays(read_lengths)

    def _split_lengths(self, lengths: Array) -> tuple[Array, Array]:
        """Return each sample's number of segments that fill a row, and the length of its other segment or 0."""
        if self.overflow == "split":
            full_counts = lengths // self._length
            return full_counts, lengths - full_counts * self._length
        is_full = lengths >= self._length if self.overflow == "truncate" else lengths == self._length
        return is_full.astype(np.int64), lengths * (lengths < self._length)

    def _count_segments(self, read_lengths: LengthReader) -> None:
        length = self._length
        self.token_count = self.overflow_sample_count = self._full_count = self._max_length = 0
        self._length_counts = np.zeros(1, np.int64)
        # The key is a digest of the lengths, because the fingerprint of some stores covers only a few samples.
        hasher = xxhash.xxh3_128(ascii((_CACHE_VERSION, length, self.overflow)).encode())
        for start, lengths in iter_length_blocks(read_lengths, self._sample_count):
            hasher.update(np.ascontiguousarray(lengths).data)
            self.token_count += int(lengths.sum())
            max_length = int(lengths.max())
            self._max_length = max(self._max_length, max_length)
            if max_length > length and self.overflow == "error":
                index = np.argmax(lengths > length)
                raise ValueError(f"sample {start + index} has length {lengths[index]}, which exceeds length={length}")
            if max_length >= length:
                self.overflow_sample_count += int(np.count_nonzero(lengths > length))
                full_counts, lengths = self._split_lengths(lengths)
                self._full_count += int(full_counts.sum())
            counts = np.bincount(lengths, minlength=len(self._length_counts))
            counts[: len(self._length_counts)] += self._length_counts
            self._length_counts = counts
        self._length_counts[0] = 0
        partial_token_count = int(self._length_counts @ np.arange(len(self._length_counts)))
        self.dropped_token_count = self.token_count - self._full_count * length - partial_token_count
        is_large = self._full_count + self._length_counts.sum() > _MAX_UNCACHED_SEGMENTS
        self._cache_key = f"pack-{hasher.hexdigest()}" if is_large else None

    def _load_arrays(self, read_lengths: LengthReader) -> None:
        build = functools.partial(self._build_arrays, read_lengths)
        self._set_arrays(load_cached_arrays(self._cache_key, build) if self._cache_key else build(allocate_arrays))

    def _set_arrays(self, arrays: Sequence[Array]) -> None:
        self.sample_indices, self.row_offsets, self.part_indices = arrays

    def _build_arrays(self, read_lengths: LengthReader, allocate: Callable[[ArraySpecs], list[Array]]) -> list[Array]:
        patterns, full_count = RowPatterns(self._length_counts, self._length), self._full_count
        slot_count = full_count + patterns.slot_count
        sample_indices, row_offsets, part_indices = arrays = allocate(
            [
                (slot_count, np.dtype(get_index_dtype(self._sample_count)).name),
                (full_count + patterns.row_count + 1, np.dtype(get_index_dtype(slot_count)).name),
                (full_count, np.min_scalar_type(self._max_length // self._length).name),
            ]
        )
        patterns.write_row_offsets(row_offsets[full_count:], full_count)
        next_row = 0
        for start, lengths in iter_length_blocks(read_lengths, self._sample_count, _ASSIGNMENT_BLOCK_SIZE):
            if self._max_length >= self._length:
                full_counts, lengths = self._split_lengths(lengths)
                long_samples = np.flatnonzero(full_counts)
                for _, positions, parts in iter_repeats(full_counts[long_samples]):
                    rows = slice(next_row, next_row := next_row + len(parts))
                    sample_indices[rows], part_indices[rows] = long_samples[positions] + start, parts
                    row_offsets[rows] = np.arange(rows.start, rows.stop)
            positions, slots = patterns.assign_slots(lengths)
            sample_indices[full_count:][slots] = (positions + start).astype(sample_indices.dtype)
        return arrays

    def __getstate__(self) -> dict[str, Any]:
        mapped_names = ("sample_indices", "row_offsets", "part_indices") if self._cache_key else ()
        return {name: value for name, value in vars(self).items() if name not in mapped_names}

    def restore_arrays(self, read_lengths: LengthReader) -> None:
        """Map the arrays again after unpickling, or rebuild them if their file is not on this machine."""
        if not hasattr(self, "sample_indices"):
            self._load_arrays(read_lengths)

    def get_fingerprint(self, store_fingerprint: str) -> str:
        if store_fingerprint not in self._fingerprints:
            digest = compute_mapped_digest(store_fingerprint, self._length, self.sample_indices, self.row_offsets)
            self._fingerprints[store_fingerprint] = digest
        return self._fingerprints[store_fingerprint]

"""Batches of similar length whose padded size fits a token budget."""

import itertools
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.sampling.ranges import concatenate_ranges, find_run_offsets, get_index_dtype
from feedline.sampling.shuffle import derive_key, hash_indices, permute_positions
from feedline.tree.dtype_names import Array

# A bucket holds the lengths down to this fraction of its longest.
_BUCKET_LENGTH_RATIO = 0.96
# Bounds of the relative noise that is added to lengths before they are sorted.
_MIN_JITTER, _MAX_JITTER = 0.04, 0.15
_SLICE_SIZE = 1 << 16


class TokenBudget(Protocol):
    # The offsets of the batches, longest first. Every epoch has batches of these sizes.
    batch_offsets: Array

    def plan_epoch(self, key: int | None) -> tuple[Array, Array]:
        """Return the order of the samples and the offsets of the batches, shuffled by `key`."""


class BatchLimits(NamedTuple):
    max_tokens: float
    max_samples: int | None = None

    def check_lengths(self, lengths: Array, indices: Array | range) -> None:
        """Raise `ValueError` unless each of `lengths`, which are those of the samples `indices`, fits a batch."""
        if len(lengths) and not (lengths.min() >= 0 and lengths.max() <= self.max_tokens):
            row = int(np.argmin((lengths >= 0) & (lengths <= self.max_tokens)))
            reason = f"exceeds max_tokens={self.max_tokens}" if lengths[row] > 0 else "is not a number from 0 up"
            raise ValueError(f"sample {indices[row]} has length {lengths[row]}, which {reason}")

    def get_length_range(self, lengths: Array) -> tuple[Any, Any]:
        """Return the length that an empty sample counts as, and the budget, in the number type of `lengths`."""
        if lengths.dtype.kind == "f":
            return self.max_tokens / 2**32, self.max_tokens
        return 1, max(int(self.max_tokens), 1)


def encode_runs(values: Array) -> tuple[Array, Array]:
    """Return the value and the length of each run of equal `values`."""
    offsets = find_run_offsets(values)
    return values[offsets[:-1]], np.diff(offsets)


def shuffle_batches(batch_offsets: Array, key: int) -> tuple[Array, Array]:
    """Return the offsets of the shuffled batches, and the new start of each original batch."""
    sizes = np.diff(batch_offsets)
    batch_order = permute_positions(np.arange(len(sizes)), len(sizes), derive_key(key, "batches"))
    shuffled_offsets = np.concatenate([[0], np.cumsum(sizes[batch_order])]).astype(batch_offsets.dtype)
    starts = np.empty_like(sizes)
    starts[batch_order] = shuffled_offsets[:-1]
    return shuffled_offsets, starts


class JitteredBudget:
    """Sorts by length times a random factor up to `1 + jitter`, so neighboring batches exchange members each epoch.

    The sample at a given rank is then at most `1 + jitter` times as long as in the exact order. Batch sizes allow
    for that, and so are the same in every epoch.
    """

    def __init__(self, lengths: Array, limits: BatchLimits) -> None:
        sample_count, is_float = len(lengths), lengths.dtype.kind == "f"
        if sample_count > 2**32:
            raise ValueError(f"max_tokens with shuffle supports up to {2**32} samples, found {sample_count}")
        min_length, max_tokens = limits.get_length_range(lengths)
        self._lengths = lengths.astype(np.float64 if is_float else np.min_scalar_type(max_tokens))
        np.maximum(self._lengths, min_length, out=self._lengths)
        # With few batches, each spans a wide range of lengths, and members need more noise to leave it.
        jitter = min(max(5 * max_tokens / max(lengths.sum().item(), min_length), _MIN_JITTER), _MAX_JITTER)
        self._noise_scale = np.float32(jitter / 2**24)
        # For small integers, the stable sort is a radix sort.
        distinct_lengths, counts = encode_runs(np.sort(self._lengths, kind=None if is_float else "stable")[::-1])
        # The margin covers the rounding of float32 sort keys.
        bounds = np.minimum(distinct_lengths * (1 + jitter + 1e-6), distinct_lengths[:1])
        sizes = max_tokens // (bounds if is_float else bounds.astype(np.int64))
        sizes = np.minimum(sizes, limits.max_samples or sample_count).astype(np.int64)
        is_run_end = np.diff(sizes, append=0) != 0
        offsets, start = [], 0
        for size, stop in zip(sizes[is_run_end].tolist(), counts.cumsum()[is_run_end].tolist()):
            if start < stop:
                offsets.append(np.arange(start, stop, size))
                start = int(offsets[-1][-1]) + size
        self.batch_offsets = np.concatenate([*offsets, [sample_count]]).astype(get_index_dtype(sample_count))

    def plan_epoch(self, key: int | None) -> tuple[Array, Array]:
        assert key is not None
        # The index in the low bits breaks ties, so the order does not depend on NumPy's sorting algorithm.
        sort_keys = np.arange(len(self._lengths), dtype=np.uint64)
        for start in range(0, len(sort_keys), _SLICE_SIZE):
            part = sort_keys[start : start + _SLICE_SIZE]
            factors = (hash_indices(part, key) >> 40).astype(np.float32) * self._noise_scale + np.float32(1)
            factors *= self._lengths[start : start + _SLICE_SIZE].astype(np.float32)
            part |= (~factors.view(np.uint32)).astype(np.uint64) << 32
        sort_keys.sort()
        offsets, starts = shuffle_batches(self.batch_offsets, key)
        sizes = np.diff(self.batch_offsets)
        order = np.empty(len(sort_keys), offsets.dtype)
        bounds = np.searchsorted(self.batch_offsets[:-1], np.arange(0, len(order), _SLICE_SIZE)).tolist()
        for first, last in itertools.pairwise([*bounds, len(sizes)]):
            indices = sort_keys[self.batch_offsets[first] : self.batch_offsets[last]] & 0xFFFFFFFF
            order[concatenate_ranges(starts[first:last], sizes[first:last])] = indices
        return order, offsets


class BucketedBudget:
    """Sorts by length, longest first. Shuffling within buckets is how version 1 states planned their epoch."""

    def __init__(self, lengths: Array, limits: BatchLimits) -> None:
        sample_count, is_float = len(lengths), lengths.dtype.kind == "f"
        min_length, max_tokens = limits.get_length_range(lengths)
        # Small unsigned integers sort fastest. Floats are only negated, because a subtraction would round them.
        ceiling = 0 if is_float else max_tokens
        slack = (ceiling - lengths).astype(np.float64 if is_float else np.min_scalar_type(max_tokens))
        self._longest_first = np.argsort(slack, kind="stable").astype(get_index_dtype(sample_count))
        slack = slack[self._longest_first]
        self._bucket_offsets = [0]
        offsets = []
        while (start := self._bucket_offsets[-1]) < sample_count:
            longest = max(ceiling - slack[start].item(), min_length)
            size = min(int(max_tokens // longest), limits.max_samples or sample_count)
            shortest = longest * _BUCKET_LENGTH_RATIO
            max_slack = slack.dtype.type(ceiling - (shortest if is_float else np.ceil(shortest)))
            similar_count = int(np.searchsorted(slack, max_slack, "right")) - start
            self._bucket_offsets.append(min(start + max(similar_count // size, 1) * size, sample_count))
            offsets.append(np.arange(start, self._bucket_offsets[-1], size))
        self.batch_offsets = np.concatenate([*offsets, [sample_count]]).astype(get_index_dtype(sample_count))

    def plan_epoch(self, key: int | None) -> tuple[Array, Array]:
        if key is None:
            return self._longest_first, self.batch_offsets
        offsets, starts = shuffle_batches(self.batch_offsets, key)
        sizes = np.diff(self.batch_offsets)
        order = np.empty_like(self._longest_first)
        for low, high in itertools.pairwise(self._bucket_offsets):
            first, last = np.searchsorted(self.batch_offsets, [low, high]).tolist()
            permutation = permute_positions(np.arange(high - low), high - low, derive_key(key, low))
            order[concatenate_ranges(starts[first:last], sizes[first:last])] = self._longest_first[low + permutation]
        return order, offsets

"""The groups of a source's samples that are cheap to read together, and the same groups for a view of it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import xxhash

from feedline.sampling.ranges import concatenate_ranges, get_index_dtype, remove_duplicates, slice_ranges
from feedline.tree.dtype_names import Array

Release = Callable[[], None]
# Starts to fetch the given blocks in the background. They stay available until the result is called.
Announce = Callable[[Array], Release]

MAX_BLOCK_SIZE = 1 << 31
# A local block of which a view has less than this fraction is not read ahead.
MIN_DENSITY = 1 / 4
_SLICE_SIZE = 1 << 16
# The last sample of a block may need the next block too. In runs of this length, that adds one read in 16.
_OVERLAPPING_RUN_LENGTH = 16


def announce_nothing(block_ids: Array) -> Release:
    return lambda: None


def announce_all(requests: Iterable[tuple[Announce, Array]]) -> Release:
    releases = [announce(block_ids) for announce, block_ids in requests if len(block_ids)]

    def release_all() -> None:
        for release in releases:
            release()

    return release_all


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Block `i` has the samples `order[offsets[i] : offsets[i + 1]]`, and reading one takes `byte_counts[i]`."""

    offsets: Array
    byte_counts: Array
    announce: Announce = announce_nothing
    # None stands for the identity.
    order: Array | None = None
    # The first block of each run, then the block count. Blocks of a run share data, so a shuffle keeps them adjacent.
    run_offsets: Array | None = None
    # The limit of the cache that announced blocks occupy. No order may depend on it.
    cache_bytes: int | None = None

    @classmethod
    def create_uniform(cls, sample_count: int, block_size: int = MAX_BLOCK_SIZE, sample_bytes: float = 0) -> Self:
        offsets = np.append(np.arange(0, sample_count, block_size), sample_count)
        return cls(offsets, (np.diff(offsets) * sample_bytes).astype(np.int64))

    def __len__(self) -> int:
        return len(self.byte_counts)

    @property
    def sample_count(self) -> int:
        return int(self.offsets[-1])

    def compute_digest(self) -> str:
        """Return a digest of all that an order depends on."""
        hasher = xxhash.xxh3_64()
        for array in (self.offsets, self.byte_counts, self.order, self.run_offsets):
            hasher.update(b"" if array is None else np.ascontiguousarray(array, "<i8").data)
        return hasher.hexdigest()

    def get_sizes(self, block_ids: Array) -> Array:
        sizes: Array = self.offsets[block_ids + 1] - self.offsets[block_ids]
        return sizes

    def get_run_offsets(self) -> Array:
        return np.arange(len(self) + 1) if self.run_offsets is None else self.run_offsets

    def get_indices(self, positions: Array) -> Array:
        """Return the sample indices at `positions` of `order`."""
        return positions if self.order is None else self.order[positions].astype(np.int64)

    def iterate_indices(self, block_ids: Array) -> Iterator[Array]:
        """Yield the sample indices of these blocks, in arrays of a bounded size."""
        starts, sizes = self.offsets[block_ids], self.get_sizes(block_ids)
        for start in range(0, int(sizes.sum()), _SLICE_SIZE):
            yield self.get_indices(concatenate_ranges(*slice_ranges(starts, sizes, start, start + _SLICE_SIZE)))

    @functools.cached_property
    def _sample_block_ids(self) -> Array:
        block_ids = np.empty(self.sample_count, get_index_dtype(len(self)))
        block_ids[self.order] = np.arange(len(self), dtype=block_ids.dtype).repeat(np.diff(self.offsets))
        return block_ids

    def locate_samples(self, indices: Array) -> Array:
        """Return the block of each sample."""
        if self.order is None:
            return self.offsets.searchsorted(indices, "right") - 1
        return self._sample_block_ids[indices].astype(np.int64)

    def select_samples(self, indices: Array) -> "Blocks":
        """Return the blocks of a view whose samples are those at `indices`."""
        block_ids, order = self.locate_samples(indices), None
        if (block_ids[1:] < block_ids[:-1]).any():
            order = block_ids.argsort(kind="stable").astype(get_index_dtype(len(indices)))
        return self._resize_blocks(np.bincount(block_ids, minlength=len(self)), order)

    def drop_samples(self, count: int) -> "Blocks":
        """Return `select_samples` of all but the first `count`."""
        if self.order is not None:
            return self.select_samples(np.arange(count, self.sample_count))
        return self._resize_blocks(np.diff(np.maximum(self.offsets, count)), None)

    def _resize_blocks(self, sizes: Array, order: Array | None) -> "Blocks":
        kept_ids = np.flatnonzero(sizes)
        is_announced = (sizes >= MIN_DENSITY * np.diff(self.offsets)) | (self.cache_bytes is not None)

        def announce(block_ids: Array) -> Release:
            return self.announce(kept_ids[block_ids][is_announced[kept_ids[block_ids]]])

        return Blocks(
            np.append(0, sizes[kept_ids].cumsum()),
            self.byte_counts[kept_ids],
            announce,
            order,
            None if self.run_offsets is None else np.unique(kept_ids.searchsorted(self.run_offsets)),
            self.cache_bytes,
        )

    def group_samples(
        self, first_indices: Array, sample_count: int, locate_spans: Callable[[Array], tuple[Array, Array]]
    ) -> "Blocks":
        """Return the blocks of a view in which each sample is a span of consecutive samples of this source.

        `first_indices` has, for each block, the first sample of the view that begins in or after it. `locate_spans`
        maps samples of the view to the first and the last sample of their spans.
        """
        if self.order is not None:  # a span then lies in arbitrary blocks
            return Blocks.create_uniform(sample_count)
        kept_ids = np.flatnonzero(np.diff(first_indices, append=sample_count))
        offsets = np.append(first_indices[kept_ids], sample_count)

        def announce(block_ids: Array) -> Release:
            first_ids = self.locate_samples(locate_spans(offsets[block_ids])[0])
            last_ids = self.locate_samples(locate_spans(offsets[block_ids + 1] - 1)[1])
            return self.announce(remove_duplicates(concatenate_ranges(first_ids, last_ids - first_ids + 1)))

        run_offsets = np.append(np.arange(0, len(kept_ids), _OVERLAPPING_RUN_LENGTH), len(kept_ids))
        byte_counts = np.add.reduceat(self.byte_counts, kept_ids)
        return Blocks(offsets, byte_counts, announce, None, run_offsets, self.cache_bytes)


def concatenate_blocks(parts: Sequence[Blocks]) -> Blocks:
    first_ids = np.cumsum([0, *map(len, parts)]).tolist()
    first_indices = np.cumsum([0, *(part.sample_count for part in parts)]).tolist()

    def join_offsets(arrays: Iterable[Array], shifts: list[int]) -> Array:
        return np.concatenate([*(array[:-1] + shift for array, shift in zip(arrays, shifts)), shifts[-1:]])

    def announce(block_ids: Array) -> Release:
        part_indices = np.searchsorted(first_ids, block_ids, "right") - 1
        return announce_all(
            (parts[index].announce, block_ids[part_indices == index] - first_ids[index])
            for index in remove_duplicates(part_indices).tolist()
        )

    order = run_offsets = None
    if any(part.order is not None for part in parts):
        orders = [part.get_indices(np.arange(part.sample_count)) for part in parts]
        order = np.concatenate([each + shift for each, shift in zip(orders, first_indices)])
    if any(part.run_offsets is not None for part in parts):
        run_offsets = join_offsets(map(Blocks.get_run_offsets, parts), first_ids)
    offsets = join_offsets((part.offsets for part in parts), first_indices)
    byte_counts = np.concatenate([part.byte_counts for part in parts])
    return Blocks(offsets, byte_counts, announce, order, run_offsets, get_min_cache_bytes(parts))


def get_min_cache_bytes(parts: Iterable[Blocks]) -> int | None:
    return min((part.cache_bytes for part in parts if part.cache_bytes is not None), default=None)

"""A plan of `pack` for a remote store, in which a row takes its segments from one block."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from feedline.sampling.blocks import Blocks, Release
from feedline.sampling.ranges import concatenate_ranges, find_run_offsets, get_index_dtype
from feedline.sources.fingerprints import compute_digest
from feedline.sources.lengths import LengthReader, create_array_length_reader, iter_length_blocks
from feedline.storage.array_cache import ArraySpecs
from feedline.tree.dtype_names import Array
from feedline.views.pack_plan import OverflowMode, PackPlan

# Each group ends with an incomplete row, so blocks with fewer rows than this are packed together.
_MIN_GROUP_ROWS = 64


class BlockPackPlan(PackPlan):
    """The `PackPlan` of each group of blocks in turn. `part_indices` has an entry for every segment."""

    def __init__(self, read_lengths: LengthReader, blocks: Blocks, length: int, overflow: OverflowMode) -> None:
        token_counts = np.zeros(len(blocks), np.int64)
        for start, lengths in iter_length_blocks(read_lengths, blocks.sample_count):
            block_ids = blocks.locate_samples(np.arange(start, start + len(lengths)))
            offsets = find_run_offsets(block_ids)[:-1]
            np.add.at(token_counts, block_ids[offsets], np.add.reduceat(lengths, offsets))
        group_tokens = _MIN_GROUP_ROWS * length
        last_group = max(int(token_counts.sum()) // group_tokens - 1, 0)
        groups = np.minimum((token_counts.cumsum() - token_counts) // group_tokens, last_group)
        self._first_blocks = find_run_offsets(groups)
        self._sample_offsets, self._order = blocks.offsets[self._first_blocks], blocks.order
        super().__init__(read_lengths, blocks.sample_count, length, overflow)

    def _count_segments(self, read_lengths: LengthReader) -> None:
        super()._count_segments(read_lengths)
        if self._cache_key:
            self._cache_key = f"pack-{compute_digest(self._cache_key, self._sample_offsets, self._order)}"

    def _build_arrays(self, read_lengths: LengthReader, allocate: Callable[[ArraySpecs], list[Array]]) -> list[Array]:
        sample_parts, size_parts, part_parts = [], [], []
        sample_dtype = get_index_dtype(self._sample_count)
        part_dtype = np.min_scalar_type(self._max_length // self._length)
        for start, stop in itertools.pairwise(self._sample_offsets.tolist()):
            indices = (
                np.arange(start, stop) if self._order is None else np.sort(self._order[start:stop]).astype(np.int64)
            )
            lengths = read_lengths(indices)
            plan = PackPlan(create_array_length_reader(lengths), len(lengths), self._length, self.overflow)
            part_indices = (lengths[plan.sample_indices] // self._length).astype(part_dtype)
            part_indices[: len(plan.part_indices)] = plan.part_indices
            sample_parts.append(indices[plan.sample_indices].astype(sample_dtype))
            size_parts.append(np.diff(plan.row_offsets))
            part_parts.append(part_indices)
        slot_count, first_rows = sum(map(len, sample_parts)), np.cumsum([0, *map(len, size_parts)])
        sample_indices, row_offsets, part_indices, group_rows = arrays = allocate(
            [
                (slot_count, np.dtype(sample_dtype).name),
                (int(first_rows[-1]) + 1, np.dtype(get_index_dtype(slot_count)).name),
                (slot_count, part_dtype.name),
                (len(first_rows), "int64"),
            ]
        )
        np.concatenate(sample_parts, out=sample_indices)
        np.concatenate(part_parts, out=part_indices)
        np.concatenate([[0], *size_parts], out=row_offsets).cumsum(out=row_offsets)
        group_rows[:] = first_rows
        return arrays

    def _set_arrays(self, arrays: Sequence[Array]) -> None:
        super()._set_arrays(arrays[:-1])
        self._first_rows = np.array(arrays[-1])

    def get_row_blocks(self, blocks: Blocks) -> Blocks:
        """Return the blocks of the rows, given those of the store."""
        first_blocks = self._first_blocks

        def announce(groups: Array) -> Release:
            starts, stops = first_blocks[groups], first_blocks[groups + 1]
            return blocks.announce(concatenate_ranges(starts, stops - starts))

        byte_counts = np.add.reduceat(blocks.byte_counts, first_blocks[:-1])
        return Blocks(self._first_rows, byte_counts, announce, cache_bytes=blocks.cache_bytes)

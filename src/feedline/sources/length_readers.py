"""Read the lengths of any source a block at a time, through its subsets, concatenations and mixes."""

import numpy as np

from feedline.sampling.ranges import group_positions
from feedline.sources.base import BatchSource
from feedline.sources.lengths import LengthReader
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath


def create_length_reader(source: BatchSource, path: KeyPath, axis: int | None = None) -> LengthReader:
    """Return `source.create_length_reader(path, axis)`, or for a view of parts, one that asks only those parts."""
    if not source.has_known_fields:  # reading the samples of whole parts could cost far more than those of the view
        return source.create_length_reader(path, axis)
    parts, map_indices = source.get_parts()
    if len(parts) > 1 and (merged_source := parts[0].merge_sources(parts)) is not None:
        parts = [merged_source]
    readers = [part.create_length_reader(path, axis) for part in parts]
    if len(parts) == 1 and map_indices is None:
        return readers[0]
    part_offsets = np.cumsum([0, *map(len, parts)])
    dtype = np.result_type(*(reader(range(min(len(part), 1))) for part, reader in zip(parts, readers)))

    def read_lengths(indices: Array | range) -> Array:
        rows = np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices
        rows = rows if map_indices is None else map_indices(rows)
        if len(readers) == 1:
            return readers[0](rows)
        lengths = np.empty(len(rows), dtype)
        for part_index, positions in group_positions(np.searchsorted(part_offsets[1:], rows, "right")):
            lengths[positions] = readers[part_index](rows[positions] - part_offsets[part_index])
        return lengths

    return read_lengths

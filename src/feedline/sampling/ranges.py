"""Arrays of indices."""

from collections.abc import Iterator

import numpy as np

from feedline.tree.dtype_names import Array


def get_index_dtype(size: int) -> type[np.signedinteger]:
    return np.int32 if size < 2**31 else np.int64


def concatenate_ranges(starts: Array, counts: Array) -> Array:
    """Return `range(start, start + count)` for each pair, concatenated."""
    ends = counts.cumsum()
    indices: Array = (starts - ends + counts).repeat(counts) + np.arange(ends[-1] if len(ends) else 0)
    return indices


def find_run_offsets(values: Array) -> Array:
    """Return the index at which each run of equal `values` starts, and then the number of values."""
    return np.append(np.flatnonzero(np.concatenate([[len(values) > 0], values[1:] != values[:-1]])), len(values))


def remove_duplicates(values: Array) -> Array:
    """Return the distinct `values` in the order of their first occurrence."""
    distinct: Array = values[np.sort(np.unique(values, return_index=True)[1])]
    return distinct


def slice_ranges(starts: Array, counts: Array, start: int, stop: int) -> tuple[Array, Array]:
    """Return the nonempty ranges that make up `concatenate_ranges(starts, counts)[start:stop]`."""
    ends = counts.cumsum()
    skipped_counts = np.maximum(start - ends + counts, 0)
    kept_counts = counts - skipped_counts - np.maximum(ends - stop, 0)
    return (starts + skipped_counts)[kept_counts > 0], kept_counts[kept_counts > 0]


def group_positions(group_indices: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct value of `group_indices`, which are not negative, with its positions in ascending order."""
    # NumPy sorts 8-bit and 16-bit integers in linear time.
    order = group_indices.astype(np.min_scalar_type(group_indices.max(initial=0))).argsort(kind="stable")
    counts = np.bincount(group_indices)
    stops = counts.cumsum()
    for group in np.flatnonzero(counts).tolist():
        yield group, order[stops[group] - counts[group] : stops[group]]


def split_range(start: int, stop: int, size: int = 1 << 16) -> Iterator[Array]:
    """Yield `range(start, stop)` in arrays of up to `size`."""
    return (np.arange(first, min(first + size, stop)) for first in range(start, stop, size))

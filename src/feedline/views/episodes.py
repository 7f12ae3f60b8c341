"""Divide a store's rows into episodes, and find the rows at which a window fits."""

import itertools
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR
from feedline.batch.spec import CollateSpec
from feedline.storage.schema import NumericField, TextField
from feedline.storage.store import Store
from feedline.tree.arrays import to_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, format_path

_BLOCK_ROWS = 1 << 16


def find_episode_lengths(store: Store, paths: list[KeyPath]) -> Array:
    """Return the length of each run of consecutive steps. Each field in `paths` holds ids or done flags."""
    is_first_step = store.get_selection().find_discontinuities()
    for path in paths:
        _mark_first_steps(store, path, is_first_step)
    is_first_step[:1] = True
    lengths = np.diff(np.flatnonzero(is_first_step), append=len(is_first_step))
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))  # they are pickled


def _mark_first_steps(store: Store, path: KeyPath, is_first_step: Array) -> None:
    field = store.get_column_field(path)
    is_scalar = isinstance(field, TextField) or (isinstance(field, NumericField) and field.shape in ((), (1,)))
    if not is_scalar or field.nullable:
        remedy = "; remove its nulls with filter or fill_null" * is_scalar
        raise ValueError(
            f"episode must name a field of ids or of boolean done flags, but {format_path('sample', path)} is "
            f"{field}{remedy}"
        )
    reader = store.create_column_reader(path, CollateSpec(), DEFAULT_ALLOCATOR)
    has_stored_values = (
        not store.source.is_mapped and isinstance(field, NumericField) and field.is_integer and not field.shape
    )
    for start, stop in itertools.pairwise([*range(1, len(store), _BLOCK_ROWS), len(store)]):
        if has_stored_values:
            values = store.create_column_length_reader(path)(range(start - 1, stop))
        else:
            batch: Any = next(reader.read_batches(np.arange(start - 1, stop), [0, stop - start + 1]))
            values = to_storage_array(batch)[0].ravel() if isinstance(batch, torch.Tensor) else np.array(batch, object)
        is_first_step[start:stop] |= values[:-1] if values.dtype == bool else values[1:] != values[:-1]


class AnchorIndex:
    """The steps of each episode that have at least `margins` steps before and after them, in order."""

    def __init__(self, episode_lengths: Array, margins: tuple[int, int]) -> None:
        lengths = episode_lengths.astype(np.int64)
        counts = np.maximum(lengths - sum(margins), 0)
        self._episode_stops, self._window_stops = lengths.cumsum(), counts.cumsum()
        self._episode_starts = self._episode_stops - lengths
        self._anchor_shifts = self._episode_starts + margins[0] - (self._window_stops - counts)
        self.window_count = int(counts.sum())

    def locate_windows(self, indices: Array) -> tuple[Array, Array, Array]:
        """Return the row of each window's anchor, and the first and last rows of its episode."""
        episodes = np.searchsorted(self._window_stops, indices, "right")
        anchors = indices + self._anchor_shifts[episodes]
        return anchors, self._episode_starts[episodes], self._episode_stops[episodes] - 1

    def count_windows_before(self, rows: Array) -> Array:
        """Return the number of windows whose anchor precedes each of `rows`."""
        episodes = np.searchsorted(self._episode_stops[:-1], rows, "right")
        first_windows = np.append(0, self._window_stops)[episodes]
        counts: Array = (rows - self._anchor_shifts[episodes]).clip(first_windows, self._window_stops[episodes])
        return counts

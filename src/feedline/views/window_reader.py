"""Read batches of windows with one gather for each field."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.collate import Collation
from feedline.batch.spec import CollateSpec, Pad
from feedline.storage.addresses import FixedShapeAccessor, get_column_accessor
from feedline.storage.derived.columns import ColumnPath, get_column_field
from feedline.storage.gather import ColumnReader, create_column_reader
from feedline.storage.schema import Field, NumericField, TextField
from feedline.storage.store import Store
from feedline.storage.table import RowLocations, Table
from feedline.tree.arrays import to_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import TreeValidationError, raise_with_path

# The steps of a window relative to its anchor. One integer selects one step, and adds no axis.
Offsets = tuple[int, ...] | int


class WindowSteps:
    """The steps at `offsets` from each anchor, clamped to the anchor's episode."""

    def __init__(self, store: Store, offsets: Offsets, anchors: Array, first_rows: Array, last_rows: Array) -> None:
        self._store, self._offsets = store, np.atleast_1d(offsets)
        self._anchors, self._first_rows, self._last_rows = anchors, first_rows, last_rows

    def _get_table_rows(self, windows: Any = slice(None)) -> Array:
        rows = self._anchors[windows, None] + self._offsets
        np.minimum(
            np.maximum(rows, self._first_rows[windows, None], out=rows), self._last_rows[windows, None], out=rows
        )
        table_rows: Array = self._store.get_table_rows(rows)
        return table_rows

    @functools.cached_property
    def table(self) -> Table:
        loader = self._store.row_loader
        return loader.get_ready_table() or loader.load_table(self._get_table_rows().reshape(-1))

    def compute_mask(self) -> Array:
        rows = self._anchors[:, None] + self._offsets
        mask: Array = (rows >= self._first_rows[:, None]) & (rows <= self._last_rows[:, None])
        return mask

    @functools.cached_property
    def locations(self) -> RowLocations:
        return self.table.locate_rows(self._get_table_rows().reshape(-1))

    @functools.cached_property
    def ranges(self) -> tuple[RowLocations, Array, RowLocations] | None:
        """For windows that are mostly ranges of rows in one chunk: where they start, the others, and their steps."""
        anchors, offsets, locate_rows = self._anchors, self._offsets, self.table.locate_rows
        if (np.diff(offsets) != 1).any() or not len(anchors):
            return None
        if self._store.get_table_rows(anchors) is anchors:  # the store's rows are the table's
            starts, ends = ((anchors + offsets[index]).clip(self._first_rows, self._last_rows) for index in (0, -1))
            is_range = ends - starts == len(offsets) - 1
        else:
            rows = self._get_table_rows()
            starts, ends, is_range = rows[:, 0].copy(), rows[:, -1].copy(), (np.diff(rows) == 1).all(1)
        is_range &= locate_rows(starts).chunk_indices == locate_rows(ends).chunk_indices
        other_windows = np.flatnonzero(~is_range)
        if 2 * len(other_windows) > len(anchors):
            return None
        starts[other_windows] = starts[is_range.argmax()]  # any readable range, which is then overwritten
        return locate_rows(starts), other_windows, locate_rows(self._get_table_rows(other_windows).reshape(-1))


# Returns the steps of the windows being read. The column readers of windows take one in place of row locations.
StepLocator = Callable[[Offsets], WindowSteps]


def create_mask_reader(offsets: Offsets, spec: CollateSpec, allocator: Allocator) -> ColumnReader:
    def read_masks(locate_steps: StepLocator, batch_offsets: list[int]) -> Iterator[Any]:
        mask = locate_steps(offsets).compute_mask().reshape(-1, *np.shape(offsets))
        return (torch.from_numpy(mask[start:stop].copy()) for start, stop in itertools.pairwise(batch_offsets))

    return _collate_windows(read_masks, spec, allocator)


def create_window_reader(
    store: Store, path: ColumnPath, offsets: Offsets, spec: CollateSpec, allocator: Allocator, in_tuple: bool
) -> ColumnReader:
    """Return a reader of the column `path`. `spec` is that of a window."""
    field = get_column_field(store.schema, path)
    offsets = 0 if type(field) is Field and not isinstance(offsets, int) else offsets
    get_reader = store.row_loader.bind_tables(
        lambda table: _create_table_reader(table.get_nested_column(path), field, offsets, spec, allocator, in_tuple)
    )
    return lambda locate_steps, batch_offsets: get_reader(locate_steps(offsets).table)(locate_steps, batch_offsets)


def _create_table_reader(
    table: Table, field: Field, offsets: Offsets, spec: CollateSpec, allocator: Allocator, in_tuple: bool
) -> ColumnReader:
    if isinstance(offsets, int):
        read_rows = create_column_reader(table, field, spec, allocator, in_tuple, not in_tuple)
        return lambda locate_steps, batch_offsets: read_rows(locate_steps(offsets).locations, batch_offsets)
    is_array = isinstance(field, NumericField) and not field.nullable
    if isinstance(field, NumericField) and is_array and field.is_fixed_shape:
        read_tensors = functools.partial(_read_fixed_windows, get_column_accessor(table, field), offsets, allocator)
        return _collate_windows(read_tensors, spec, allocator)
    # Padding the steps gives the same result as padding the windows, unless an option refers to their axes.
    pads_steps = is_array and isinstance(spec.collate_mode, Pad) and spec.collate_mode.is_fill_only
    is_text = isinstance(field, TextField) and not field.nullable
    step_spec = spec if pads_steps else CollateSpec(None if is_text else "as_list")
    read_steps = create_column_reader(table, field, step_spec, allocator, in_tuple=False, in_dict=True)

    def read_windows(locate_steps: StepLocator, batch_offsets: list[int]) -> Iterator[Any]:
        size = len(offsets)
        for steps in read_steps(locate_steps(offsets).locations, [offset * size for offset in batch_offsets]):
            if isinstance(steps, torch.Tensor):
                yield steps.view(len(steps) // size, size, *steps.shape[1:])
            else:
                yield [steps[start : start + size] for start in range(0, len(steps), size)]

    return read_windows if pads_steps else _collate_windows(read_windows, spec, allocator)


def _collate_windows(read_windows: ColumnReader, spec: CollateSpec, allocator: Allocator) -> ColumnReader:
    """Return a reader that applies the collate mode of `spec` to the windows that `read_windows` yields."""

    def collate_batch(windows: Any) -> Any:
        try:
            return Collation(allocator).collate_column(list(windows), spec) if len(windows) else []
        except TreeValidationError as error:
            raise_with_path(error, "field")

    if spec.collate_mode is None:
        return read_windows
    return lambda locate_steps, batch_offsets: map(collate_batch, read_windows(locate_steps, batch_offsets))


def _read_fixed_windows(
    accessor: FixedShapeAccessor,
    offsets: tuple[int, ...],
    allocator: Allocator,
    locate_steps: StepLocator,
    batch_offsets: list[int],
) -> Iterator[torch.Tensor]:
    steps, size = locate_steps(offsets), len(offsets)
    if steps.ranges is None or not accessor.has_small_rows:
        batches = accessor.read_batches(steps.locations, [offset * size for offset in batch_offsets], allocator)
        yield from (batch.view(len(batch) // size, size, *batch.shape[1:]) for batch in batches)
        return
    first_locations, other_windows, other_locations = steps.ranges
    batches = accessor.read_ranges(first_locations, size, batch_offsets, allocator)
    if not len(other_windows):
        yield from batches
        return
    other_steps = next(accessor.read_batches(other_locations, [0, len(other_windows) * size], DEFAULT_ALLOCATOR))
    other_values = to_storage_array(other_steps)[0].reshape(len(other_windows), size, *other_steps.shape[1:])
    other_bounds = itertools.pairwise(np.searchsorted(other_windows, batch_offsets).tolist())
    for batch, first_window, (start, stop) in zip(batches, batch_offsets, other_bounds):
        if start < stop:
            to_storage_array(batch)[0][other_windows[start:stop] - first_window] = other_values[start:stop]
        yield batch

"""One column of a store, held on a device. Shapes come from the host's lengths, so no value is ever read back."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from feedline.batch.accelerators import upload_tensor
from feedline.batch.allocators import BufferPool
from feedline.batch.spec import CollateSpec, Pad
from feedline.batch.splitting import split_rows
from feedline.batch.uneven_rows import can_pad_on_device, plan_rows, select_items, split_uneven_rows
from feedline.storage.schema import Field, NumericField
from feedline.storage.store import Store
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, TreeValidationError, format_path, raise_with_path

_UPLOAD_BYTES = 1 << 25


@dataclasses.dataclass
class RowGroup:
    """The rows of consecutive batches, which every column gathers in one call."""

    indices: Array
    batch_offsets: list[int]
    device: torch.device

    @functools.cached_property
    def device_indices(self) -> Tensor:
        return upload_tensor(torch.from_numpy(np.array(self.indices, np.int64)), self.device)

    @functools.cached_property
    def row_counts(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.batch_offsets)]


def can_reside(field: Field) -> bool:
    return isinstance(field, NumericField) and not field.nullable and (field.is_fixed_shape or field.is_ragged)


class DeviceColumn:
    """`values` has an item for each row of a fixed-shape field, and the concatenated rows of a ragged one."""

    values: Tensor

    def __init__(self, store: Store, path: KeyPath, field: NumericField) -> None:
        self.path, self.field, self._item_shape = path, field, field.known_shape
        self._item_bytes = math.prod(self._item_shape) * field.dtype.itemsize
        self._offsets: Array | None = None
        if field.is_ragged:
            self._offsets = np.concatenate([[0], store.get_lengths(path, 0).cumsum()])
        self._item_count = len(store) if self._offsets is None else int(self._offsets[-1])
        self.byte_count = self._item_count * self._item_bytes
        # Gathering a ragged item also takes several indices.
        self.working_bytes = self.byte_count + 16 * self._item_count * field.is_ragged

    def allocate_values(self, store: Store, device: torch.device) -> Callable[[Array], None]:
        """Return a function that uploads the rows at some consecutive indices."""
        offsets = self._offsets
        self.values = torch.empty((self._item_count, *self._item_shape), dtype=self.field.dtype, device=device)
        spec = CollateSpec() if offsets is None else CollateSpec("ragged", is_explicit=True)
        reader = store.create_column_reader(self.path, spec, BufferPool())

        def upload_rows(indices: Array) -> None:
            batch = next(reader.read_batches(indices, [0, len(indices)]))
            batch, start = (batch, int(indices[0])) if offsets is None else (batch.values, int(offsets[indices[0]]))
            self.values[start : start + len(batch)].copy_(batch)

        return upload_rows

    def can_gather(self, spec: CollateSpec) -> bool:
        if self._offsets is not None and isinstance(spec.collate_mode, Pad):
            return can_pad_on_device(spec.collate_mode, self.field.dtype)
        return spec.collate_mode == (None if self._offsets is None else "ragged")

    def read_batches(self, pad: Pad | None, group: RowGroup, batch_offsets: list[int]) -> Iterator[object]:
        if self._offsets is None:
            return iter(split_rows(select_items(self.values, group.device_indices), group.row_counts))
        starts = self._offsets[group.indices]
        try:
            rows = plan_rows(self.values, starts, self._offsets[group.indices + 1] - starts, group.row_counts, pad)
        except TreeValidationError as error:
            raise_with_path(error, format_path("batch", self.path))
        rows.tables = {name: upload_tensor(table, group.device) for name, table in rows.tables.items()}
        return split_uneven_rows(rows)


def upload_columns(columns: list[DeviceColumn], store: Store, device: torch.device) -> None:
    """All columns of some rows are read together, so that a block is downloaded once."""
    uploaders = [column.allocate_values(store, device) for column in columns]
    loader = store.create_row_loader([column.path for column in columns] or [()])
    row_count = max(_UPLOAD_BYTES // (8 + sum(column.byte_count for column in columns) // max(len(store), 1)), 1)
    for start in range(0, len(store), row_count):
        indices = np.arange(start, min(start + row_count, len(store)))
        loader.verify_rows(store.get_table_rows(indices))
        for upload_rows in uploaders:
            upload_rows(indices)

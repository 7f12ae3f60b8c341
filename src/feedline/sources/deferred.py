"""Columns that a reader leaves unfinished, because their work is random, or slow enough to need other threads.

Only the caller knows each sample's position in the epoch, and which batches come next. It finishes them with a
`PendingBatch`, after every view has selected and merged its rows.
"""

import abc
import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from feedline.batch.allocators import Allocator
from feedline.execution.random_state import draw_seed, get_generator
from feedline.sampling.shuffle import hash_indices
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, format_path


class PendingColumn(Protocol):
    def wait_for_errors(self) -> dict[int, Exception]:
        """Wait until the work is done, and return the error of each row that failed."""

    def collate_fields(self, key: Hashable) -> dict[Hashable, Any]:
        """Return the column under `key`, and any fields that it adds to its parent."""

    def get_row_fields(self, key: Hashable, row: int) -> dict[Hashable, Any]:
        """Like `collate_fields`, for one sample."""

    def cancel_work(self) -> None: ...


class DeferredColumn(abc.ABC):
    @property
    @abc.abstractmethod
    def is_random(self) -> bool: ...

    @abc.abstractmethod
    def get_layout(self) -> Any:
        """Return a value that is equal for columns that can be merged."""

    @abc.abstractmethod
    def merge_columns(self, columns: Sequence[Any], order: list[int]) -> "DeferredColumn":
        """Return the rows at `order` of the concatenation of `columns`, which start with this one."""

    @abc.abstractmethod
    def start_work(self, draw_keys: Array, allocator: Allocator, has_device: bool) -> PendingColumn:
        """Row `i` draws from `draw_keys[i]`. With `has_device`, the result may hold a `DeviceConversion`."""


def find_deferred_columns(batch: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, DeferredColumn]]:
    if isinstance(batch, DeferredColumn):
        yield path, batch
    elif isinstance(batch, (dict, list)):
        for key, child in batch.items() if isinstance(batch, dict) else enumerate(batch):
            if type(child) not in (torch.Tensor, str, bytes):
                yield from find_deferred_columns(child, (*path, key))


def replace_fields(node: Any, parent_path: KeyPath, fields: Mapping[Any, Any]) -> Any:
    """Return a copy of `node` in which the container at `parent_path` has `fields`."""
    if parent_path:
        fields = {parent_path[0]: replace_fields(node[parent_path[0]], parent_path[1:], fields)}
    if isinstance(node, tuple):
        children = [fields.get(index, child) for index, child in enumerate(node)]
        return getattr(node, "_make", tuple)(children)
    node = copy.copy(node)
    for key, value in fields.items():
        node[key] = value
    return node


class PendingBatch:
    """The work on the deferred columns of one batch, which starts at once.

    Without `draw_keys`, random columns draw from `get_generator()`. All columns of a row share its draws.
    """

    def __init__(
        self,
        columns: Iterable[tuple[KeyPath, DeferredColumn]],
        indices: Any,
        allocator: Allocator,
        draw_keys: Array | None = None,
        has_device: bool = False,
    ) -> None:
        columns = list(columns)
        if draw_keys is None:
            key = draw_seed(get_generator()) if any(column.is_random for _, column in columns) else 0
            draw_keys = hash_indices(np.arange(len(indices), dtype=np.uint64), key)
        self.indices, self.draw_keys = indices, draw_keys
        self._columns = [(path, column.start_work(draw_keys, allocator, has_device)) for path, column in columns]

    def wait_for_errors(self) -> dict[int, Exception]:
        """Return an error that names the sample for each row that failed, in row order."""
        errors: dict[int, Exception] = {}
        for path, column in self._columns:
            for row, cause in column.wait_for_errors().items():
                subject = f"{format_path('sample', path)} at index {self.indices[row]}"
                errors[row] = ValueError(f"{subject} cannot be decoded: {cause}")
                errors[row].__cause__ = cause
        return dict(sorted(errors.items()))

    def raise_errors(self) -> None:
        for error in self.wait_for_errors().values():
            error.add_note('remove the sample; a loader with on_error="skip" leaves it out')
            raise error

    def complete_batch(self, batch: Any) -> Any:
        """Return `batch` with its finished columns. No row may have failed."""
        for path, column in self._columns:
            batch = replace_fields(batch, path[:-1], column.collate_fields(path[-1]))
        return batch

    def complete_sample(self, sample: Any, row: int) -> Any:
        for path, column in self._columns:
            sample = replace_fields(sample, path[:-1], column.get_row_fields(path[-1], row))
        return sample

    def cancel_work(self) -> None:
        for _, column in self._columns:
            column.cancel_work()

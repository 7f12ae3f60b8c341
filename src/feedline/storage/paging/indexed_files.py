"""The blocks of a list of data files, and what their block indices store."""

import abc
import collections
import copy
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from feedline.sampling.ranges import group_positions
from feedline.storage.block_index import BlockIndex, read_block_index
from feedline.storage.file_list import FileList, ReadBytes
from feedline.storage.paging.base import BlockStorage, RowRange, slice_ranges
from feedline.storage.paging.tasks import DOWNLOAD_THREAD_COUNT, map_concurrently
from feedline.storage.schema import Field
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array

_MAX_CACHED_INDICES = 1024
_MAX_CACHED_LENGTH_BYTES = 256 << 20


class IndexedFiles(BlockStorage, abc.ABC):
    """The first `row_count` rows of `files`. A merged file may end with rows that were appended after a snapshot."""

    def __init__(self, files: FileList, read_bytes: ReadBytes, field: Field, row_count: int) -> None:
        self.files, self._read_bytes, self._field, self._layout = files, read_bytes, field, files.blocks
        block_count = int(np.searchsorted(self._layout.row_offsets, row_count))
        self.row_offsets = np.append(self._layout.row_offsets[:block_count], row_count)
        self._indices: dict[int, BlockIndex] = {}
        self._index_failures: dict[int, OSError] = {}
        self._lengths: collections.OrderedDict[tuple[int, tuple[str, ...]], Array | None] = collections.OrderedDict()
        self._length_bytes = 0
        self._locks: weakref.WeakValueDictionary[tuple[int, str, int], Any] = weakref.WeakValueDictionary()

    @functools.cached_property
    def block_bytes(self) -> Array:  # type: ignore[override]
        return self._layout.estimate_bytes()[: len(self.row_offsets) - 1]

    def _get_lock(self, kind: Literal["block", "index"], number: int) -> Any:
        """A forked child has other locks, because it must not wait for its parent's threads."""
        return self._locks.setdefault((os.getpid(), kind, number), threading.Lock())

    def _get_index(self, file_index: int, read_bytes: ReadBytes | None = None) -> BlockIndex:
        earlier_failure = self._index_failures.get(file_index)
        with self._get_lock("index", file_index):
            if (index := self._indices.get(file_index)) is None:
                # Otherwise each waiting thread would repeat all retries, one thread after another.
                if (failure := self._index_failures.get(file_index)) is not None and failure is not earlier_failure:
                    raise copy.copy(failure)
                if len(self._indices) >= _MAX_CACHED_INDICES:
                    self._indices, self._index_failures = {}, {}
                try:
                    index = read_block_index(read_bytes or self._read_bytes, self.files[file_index])
                except (ConnectionError, TimeoutError) as error:
                    self._index_failures[file_index] = copy.copy(error)  # without its traceback
                    raise
                self._indices[file_index] = index
            return index

    @abc.abstractmethod
    def _load_blocks(self, block_indices: list[int]) -> list[list[Any]]:
        """Return the chunks of each block."""

    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]:
        offsets = self._layout.row_offsets
        starts, stops = np.array(ranges).T.tolist()
        block_ranges = map(range, offsets.searchsorted(starts, "right") - 1, offsets.searchsorted(stops))
        block_indices = sorted(set(itertools.chain.from_iterable(block_ranges)))
        blocks: list[tuple[int, Any]] = []
        for block_index, chunks in zip(block_indices, self._load_blocks(block_indices)):
            start, stop = offsets[block_index : block_index + 2].tolist()
            if (row_count := sum(map(len, chunks))) != stop - start:
                name = self.files[self._layout.locate_block(block_index)[0]].name
                raise ValueError(f"{name} has a block of {row_count} rows, but the manifest records {stop - start}")
            blocks += zip(itertools.accumulate(map(len, chunks), initial=start), chunks)
        return slice_ranges(Table.from_blocks(blocks), ranges)

    def read_stored_lengths(self, path: tuple[str, ...], rows: Array) -> Array | None:
        """Return the length or scalar value of the column `path` in `rows`, or None if a file does not store them."""

        file_offsets, lengths = self.files.row_offsets, None
        groups = list(group_positions(file_offsets[1:].searchsorted(rows, "right")))
        for start in range(0, len(groups), 8 * DOWNLOAD_THREAD_COUNT):
            file_indices, position_groups = zip(*groups[start : start + 8 * DOWNLOAD_THREAD_COUNT])
            arrays = self._load_lengths(path, list(map(int, file_indices)))
            for file_index, positions, array in zip(file_indices, position_groups, arrays):
                if array is None:
                    return None
                if lengths is None:
                    lengths = np.empty(len(rows), np.float64 if array.dtype.kind == "f" else np.int64)
                lengths[positions] = array[rows[positions] - file_offsets[file_index]]
        return lengths

    def _load_lengths(self, path: tuple[str, ...], file_indices: list[int]) -> list[Array | None]:
        def read_file_lengths(file_index: int) -> Array | None:
            array = self._get_index(file_index).read_lengths(self._read_bytes, path)
            is_unsigned = array is not None and array.dtype.kind == "i" and array.min(initial=0) >= 0
            return (
                array.astype(np.min_scalar_type(array.max(initial=0))) if array is not None and is_unsigned else array
            )

        absent = np.empty(0)
        arrays = {index: self._lengths.get((index, path), absent) for index in file_indices}
        missing_indices = [index for index, array in arrays.items() if array is absent]
        for index, array in zip(missing_indices, map_concurrently(read_file_lengths, missing_indices)):
            arrays[index] = self._lengths[index, path] = array
            self._length_bytes += getattr(array, "nbytes", 0)
        while self._length_bytes > _MAX_CACHED_LENGTH_BYTES and len(self._lengths) > 1:
            self._length_bytes -= getattr(self._lengths.popitem(last=False)[1], "nbytes", 0)
        return list(arrays.values())

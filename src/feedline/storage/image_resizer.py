"""Resize the images in a stream of chunks on threads, in order and in bounded memory."""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.execution.affinity import count_cores
from feedline.images.encoding_resized import LossyResizeError, resize_image
from feedline.storage.blocks import ReadOptions, RowBlock
from feedline.storage.buffers import get_list_items, get_list_lengths, get_validity
from feedline.storage.errors import InputError, wrap_input_errors
from feedline.storage.image_fields import ImageFields, get_child_path, is_binary
from feedline.storage.layout import Chunk, create_list_array
from feedline.storage.readers.images import InvalidImages
from feedline.storage.schema import Field, ListField, RecordField
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, format_path

# Receives a field's path, its values, and the row of the chunk that each value is in.
_ColumnFunction = Callable[[KeyPath, Any, Array], Any]


class _PendingBlock(NamedTuple):
    block: RowBlock
    # None stands for a missing value.
    futures: dict[KeyPath, list[Future[bytes] | None]]


def resize_blocks(blocks: Iterable[RowBlock], options: ReadOptions) -> Generator[RowBlock, None, None]:
    """The rows of each block are a `Chunk` in the stored layout. Rows with an invalid image are omitted."""
    core_count = count_cores()
    thread_count = options.worker_count or core_count
    executor = ThreadPoolExecutor(thread_count, "feedline-resize")
    resizer, pending = _Resizer(executor, options), collections.deque[_PendingBlock]()
    try:
        for block in blocks:
            pending.append(resizer.submit_block(block))
            # A block may have only one large image. The blocks behind the first must occupy all threads.
            while sum(len(each.block.rows.array) for each in list(pending)[1:]) >= thread_count:
                yield from resizer.finish_block(pending.popleft())
        while pending:
            yield from resizer.finish_block(pending.popleft())
        resizer.raise_errors()
    finally:
        executor.shutdown(cancel_futures=True)


class _Resizer:
    def __init__(self, executor: ThreadPoolExecutor, options: ReadOptions) -> None:
        assert options.resize is not None
        self._executor, self._options = executor, options.resize
        self._fields, self._invalid_images = ImageFields(options.resize), InvalidImages(options.report_error)
        self._image_count = self._row_count = 0

    def submit_block(self, block: RowBlock) -> _PendingBlock:
        is_mask, pending = self._fields.select_paths(block.rows), _PendingBlock(block, {})

        def submit_column(path: KeyPath, values: Any, rows: Array) -> Any:
            if path in is_mask:
                pending.futures[path] = [
                    self._executor.submit(self._resize_value, value, is_mask[path]) if value.is_valid else None
                    for value in values
                ]
                self._image_count += len(values) - values.null_count
            return values

        field, array = block.rows
        _map_binary_columns(submit_column, field, array, (), np.arange(len(array)))
        self._row_count += len(array)
        return pending

    def _resize_value(self, value: Any, is_mask: bool) -> bytes:
        data: bytes = value.as_py()
        try:
            return resize_image(data, self._options.short_side, self._options.quality, is_mask)
        except LossyResizeError:
            if len(self._fields) > 1:  # it would no longer have the size of its mask
                raise
            return data

    def finish_block(self, pending: _PendingBlock) -> Iterator[RowBlock]:
        block, (field, array) = pending.block, pending.block.rows
        errors: dict[int, InputError] = {}

        def get_result(future: Future[bytes], path: KeyPath, row: int) -> bytes | None:
            try:
                if future.exception() is None:  # a location may be slow to format
                    return future.result()
                with wrap_input_errors(f"{block.format_location(row)}: {format_path('sample', path)}"):
                    return future.result()
            except InputError as error:
                errors.setdefault(row, error)
                return None

        def collect_column(path: KeyPath, values: Any, rows: Array) -> Any:
            if path not in pending.futures:
                return values
            futures = zip(pending.futures[path], rows.tolist())
            return pa.array([future and get_result(future, path, row) for future, row in futures], values.type)

        array = _map_binary_columns(collect_column, field, array, (), np.arange(len(array)))
        invalid_rows = sorted(errors)
        for row in invalid_rows:
            self._invalid_images.add_error(errors[row])
        for previous_row, stop in zip([-1, *invalid_rows], [*invalid_rows, len(array)]):
            if previous_row + 1 < stop and not self._invalid_images.will_raise:
                yield block.select_range(Chunk(field, array[previous_row + 1 : stop]), previous_row + 1)

    def raise_errors(self) -> None:
        self._invalid_images.raise_errors(self._image_count)
        if self._row_count:
            self._fields.check_all_found()


def _map_binary_columns(function: _ColumnFunction, field: Field, array: Any, path: KeyPath, rows: Array) -> Any:
    if isinstance(field, RecordField) and field:
        children = [
            _map_binary_columns(function, child, values, get_child_path(field, path, key), rows)
            for key, child, values in zip(field, field.fields.values(), array.flatten())
        ]
        return pa.Array.from_buffers(array.type, len(array), [get_validity(array)], children=children)
    if isinstance(field, ListField):
        lengths = get_list_lengths(array)
        items = _map_binary_columns(function, field.item_field, get_list_items(array), path, rows.repeat(lengths))
        return create_list_array(array.type, lengths, items, get_validity(array))
    return function(path, array, rows) if is_binary(field) else array

"""Turn blocks of rows into chunks of a split's field. A block that fails is halved until the invalid row is found."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from feedline.storage.arrow_input import convert_columns
from feedline.storage.blocks import RowBlock
from feedline.storage.buffers import get_valid_mask
from feedline.storage.errors import TypeConflictError
from feedline.storage.layout import Chunk, count_rows
from feedline.storage.schema import Field, RecordField
from feedline.storage.split_schema import SplitSchema
from feedline.tree.errors import KeyPath, TreeValidationError, get_error_path, raise_with_path


class BlockEncoder:
    def __init__(self, schema: SplitSchema, report_error: Callable[[Exception], None]) -> None:
        self.schema, self._report_error = schema, report_error
        # The first row with a value in each field. It decided the field's type, so it may be the one at fault.
        self._first_rows: dict[KeyPath, tuple[Callable[[int], str], int]] = {}

    def encode_block(self, block: RowBlock) -> Iterator[RowBlock]:
        """Yield the runs of valid rows, each as a block whose rows are a `Chunk`."""
        pending_ranges = [(0, count_rows(block.rows))]
        while pending_ranges:
            start, stop = pending_ranges.pop()
            if start == stop and isinstance(block.rows, list):
                continue
            previous_field = self.schema.source_field
            try:
                chunk = self.schema.fit_chunk(_convert_rows(block, start, stop), not block.has_snapshots)
            except (TreeValidationError, TypeError, ValueError) as error:
                if stop - start <= 1:
                    self._report_error(self._locate_error(error, block, start))
                else:
                    pending_ranges += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                continue
            if block.path is not None and self.schema.source_field != previous_field:
                self._record_first_rows(chunk.field, chunk.array, (), block.format_location, start)
            if start < stop:
                yield block.select_range(chunk, start)

    def _record_first_rows(
        self, field: Field, array: Any, path: KeyPath, format_location: Callable[[int], str], start: int
    ) -> None:
        if array.null_count < len(array):
            if path not in self._first_rows:
                self._first_rows[path] = (
                    format_location,
                    start + (int(get_valid_mask(array).argmax()) if array.null_count else 0),
                )
            if isinstance(field, RecordField):
                for key, (name, child) in zip(field, field.fields.items()):
                    self._record_first_rows(child, array.field(name), (*path, key), format_location, start)

    def _locate_error(self, error: Exception, block: RowBlock, row: int) -> Exception:
        path, hint = get_error_path(error), ""
        if isinstance(error, TypeConflictError):
            if block.path is not None and path in self._first_rows:
                format_location, first_row = self._first_rows[path]
                hint = f"; the field's first value is at {format_location(first_row)}"
            hint += "; to convert the field, declare its type in schema" if path else ""
        try:
            raise_with_path(error, "")
        except (TypeError, ValueError) as public_error:
            if (detail := vars(public_error).get("detail")) is None:
                raise
            separator = ": sample" if block.path is not None and not detail.startswith(":") else ""
            return type(public_error)(block.format_location(row) + separator + detail + hint)


def _convert_rows(block: RowBlock, start: int, stop: int) -> Chunk:
    rows = block.rows
    if isinstance(rows, Chunk):
        return Chunk(rows.field, rows.array[start:stop])
    if isinstance(rows, list):
        from feedline.storage.chunks import encode_samples, encode_snapshots  # they import torch

        return encode_snapshots(rows[start:stop]) if block.has_snapshots else encode_samples(rows[start:stop], True)
    batch = rows if stop - start == len(rows) else rows[start:stop]
    field, columns = convert_columns(batch.schema, [[column] for column in batch.columns], is_partial=len(batch) > 0)
    return Chunk(field, pa.StructArray.from_arrays([chunks[0] for chunks in columns], list(field.fields)))

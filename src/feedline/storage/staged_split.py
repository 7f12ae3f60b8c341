"""The uncommitted files of one split."""

from collections.abc import Iterator
from typing import Any, Literal

import pyarrow as pa

from feedline.storage import blocks
from feedline.storage.block_encoder import BlockEncoder
from feedline.storage.blocks import RowBlock, create_index_formatter, raise_error
from feedline.storage.casting import has_same_encoding
from feedline.storage.declaration import Declaration
from feedline.storage.layout import Chunk, from_record_batch, get_file_schema
from feedline.storage.schema import UNKNOWN_FIELD, Field, iter_leaf_fields
from feedline.storage.split_schema import SplitSchema
from feedline.storage.transaction import StagedFile, StagingArea

Compression = Literal["zstd"] | None
_MAX_PENDING_CHUNKS = 1024
# Each column of each block costs a system call to write and an array to open, so a wide schema gets larger blocks.
_MAX_NARROW_COLUMN_COUNT = 32


def validate_compression(compression: object) -> None:
    if compression not in (None, "zstd"):
        raise ValueError(f'compression must be "zstd" or None, found {compression!r}')


def _get_max_block_bytes(field: Field) -> int:
    is_wide = sum(1 for _ in iter_leaf_fields(field)) > _MAX_NARROW_COLUMN_COUNT
    return blocks.BLOCK_BYTES * 2 if is_wide else max(blocks.BLOCK_BYTES // 2, 1)


def _split_array(array: Any, max_bytes: int) -> Iterator[tuple[Any, int]]:
    """Yield slices of `array` with their sizes. Each has at most `max_bytes`, or one row."""
    byte_count = max(array.nbytes, len(array))  # rows may have no bytes, and their count must be bounded too
    if byte_count <= max_bytes or len(array) == 1:
        yield array, byte_count
        return
    slice_count = byte_count * 4 // (max_bytes * 3) + 1  # with a margin, because rows differ in size
    row_count = -(-len(array) // slice_count)
    for start in range(0, len(array), row_count):
        yield from _split_array(array.slice(start, row_count), max_bytes)


def _can_share_file(field: Field, wider_field: Field) -> bool:
    # A nullable record is stored as one column, and any other as a column for each child.
    return field == wider_field or (
        has_same_encoding(field, wider_field) and get_file_schema(field) == get_file_schema(wider_field)
    )


class StagedSplit:
    """A new file starts whenever the field's encoding changes. `finish_files` rewrites those that are outdated."""

    def __init__(self, staging_area: StagingArea, compression: str | None = None) -> None:
        self._staging_area, self._compression = staging_area, compression
        self._files: list[StagedFile] = []
        # Small chunks are merged, because each block has a cost whenever the store is opened or downloaded.
        self._pending_arrays: list[Any] = []
        self._pending_bytes = 0
        # Submitted together, so that the caller need not wait for the write of all but the last.
        self._ready_blocks: list[tuple[Any, int]] = []
        self._field = UNKNOWN_FIELD
        self._max_block_bytes = 0

    def append_chunk(self, chunk: Chunk) -> None:
        if not self._files or not _can_share_file(self._field, chunk.field):
            self._end_block()
            self._write_ready_blocks()
            self._start_file(chunk.field)
            self._max_block_bytes = _get_max_block_bytes(chunk.field)
        self._field = self._files[-1].field = chunk.field
        min_bytes = blocks.BLOCK_BYTES // 8
        for array, byte_count in _split_array(chunk.array, self._max_block_bytes):
            if byte_count >= min_bytes:
                self._end_block()
            self._pending_arrays.append(array)
            self._pending_bytes += byte_count
            if self._pending_bytes >= min_bytes or len(self._pending_arrays) >= _MAX_PENDING_CHUNKS:
                self._end_block()
            if sum(byte_count for _, byte_count in self._ready_blocks) > blocks.BLOCK_BYTES * 2:
                self._write_ready_blocks()
        self._write_ready_blocks()

    def _start_file(self, field: Field) -> None:
        if self._files:
            self._files[-1].close_file()
        self._files.append(self._staging_area.stage_file(field, self._compression))

    def _end_block(self) -> None:
        if arrays := self._pending_arrays:
            self._ready_blocks.append(
                (arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays), self._pending_bytes)
            )
            self._pending_arrays, self._pending_bytes = [], 0

    def _write_ready_blocks(self) -> None:
        if ready_blocks := self._ready_blocks:
            self._ready_blocks = []
            if self._files[-1].is_full:
                self._start_file(self._field)
            self._files[-1].append_blocks(ready_blocks)

    def finish_files(self, field: Field) -> list[StagedFile]:
        """Return the closed files, all in the layout of `field`."""
        self._end_block()
        self._write_ready_blocks()
        final_files: list[StagedFile] = []
        rewritten, row_offset = None, 0
        for file in self._files:
            file.close_file()
            if _can_share_file(file.field, field):
                final_files += [*(rewritten.finish_files(field) if rewritten else ()), file]
                rewritten = None
            else:
                rewritten = rewritten or StagedSplit(self._staging_area, self._compression)
                rewritten._append_file(file, field, row_offset)
            row_offset += file.row_count
        return final_files + (rewritten.finish_files(field) if rewritten else [])

    def _append_file(self, file: StagedFile, field: Field, row_offset: int) -> None:
        encoder = BlockEncoder(SplitSchema(Declaration(), stored=field, reference=None), raise_error)
        for batch in file.read_batches():
            rows = Chunk(file.field, from_record_batch(batch, file.field))
            for block in encoder.encode_block(RowBlock(rows, create_index_formatter(row_offset))):
                self.append_chunk(block.rows)
            row_offset += len(batch)
        file.discard_file()

    def discard_files(self) -> None:
        for file in self._files:
            file.discard_file()

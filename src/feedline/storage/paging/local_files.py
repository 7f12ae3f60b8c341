"""Uncompressed local data files, which are read in place. Their blocks are verified on first read."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.storage.block_index import BlockIndex
from feedline.storage.file_list import BlockLayout, CorruptDataError, DataFile, FileList, LocalReader
from feedline.storage.integrity import verify_file_size
from feedline.storage.layout import from_record_batch, get_file_schema
from feedline.storage.paging.advice import load_buffer, read_single_pages
from feedline.storage.paging.block_states import BlockState, SharedStates
from feedline.storage.paging.indexed_files import IndexedFiles
from feedline.storage.schema import Field
from feedline.storage.table import Table

# A file of format version 1 or 2 has one checksum. Verifying a larger one would stall the first read.
_MAX_UNINDEXED_BYTES = 64 << 20


def map_file(path: Path) -> Any:
    """Return the file as an Arrow buffer. No file descriptor stays open."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def read_arrow_batches(buffer: Any, path: Path) -> tuple[Any, list[Any]]:
    """Return the schema and the record batches of a mapped Arrow file or stream."""
    try:
        with read_single_pages(buffer):
            if buffer[:6].to_pybytes() == b"ARROW1":
                reader = pa.ipc.open_file(buffer)
                batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
            else:
                reader = pa.ipc.open_stream(buffer)
                batches = list(reader)
                _check_end_of_stream(buffer)
            for batch in batches:
                batch.validate()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is not a valid Arrow file: {error}") from None
    return reader.schema, [batch for batch in batches if len(batch)]


def _check_end_of_stream(buffer: Any) -> None:
    """PyArrow accepts a stream that ends between two messages, and ignores whatever follows the marker."""
    stream = pa.BufferReader(buffer)
    last_message_end = max(stream.tell() for _ in pa.ipc.MessageReader.open_stream(stream))
    if stream.tell() == last_message_end:
        raise OSError("the stream has no end-of-stream marker, so it was truncated or its writer was not closed")
    if stream.read(4) == b"\xff" * 4:
        raise OSError("a second stream follows the end-of-stream marker; save each stream as its own file")


class LocalFiles(IndexedFiles):
    """Maps a file for each block that is loaded."""

    has_unverified_blocks = True
    prefetch_thread_count = 4

    def __init__(self, directory: Path, files: FileList, field: Field, row_count: int, states: SharedStates) -> None:
        super().__init__(files, LocalReader(directory), field, row_count)
        self._directory, self._states = directory, states.get_array(int(self._layout.file_offsets[-1]))

    def _map_file(self, file_index: int) -> Any:
        verify_file_size(self._directory, file := self.files[file_index])
        return map_file(self._directory / file.name)

    def _read_index(self, file_index: int, buffer: Any) -> BlockIndex:
        """Compaction may have deleted the file since it was mapped."""
        return self._get_index(file_index, lambda name, offset, byte_count: buffer[offset : offset + byte_count])

    def _load_blocks(self, block_indices: list[int]) -> list[list[Any]]:
        blocks, last_file_index, buffer = [], None, None
        for file_index, index_in_file in map(self._layout.locate_block, block_indices):
            if file_index != last_file_index:
                last_file_index, buffer = file_index, self._map_file(file_index)
            assert buffer is not None
            with read_single_pages(buffer):
                index = self._read_index(file_index, buffer)
                offset, byte_count = index.blocks[index_in_file][:2]
                blocks.append(index.decode_block(index_in_file, buffer[offset : offset + byte_count], self._field))
        return blocks

    def announce_block(self, block_index: int) -> None:
        if self._states[block_index] == BlockState.UNVERIFIED:
            self._states[block_index] = BlockState.ANNOUNCED

    def is_cheap_to_verify(self, block_index: int) -> bool:
        return bool(self._states[block_index] != BlockState.UNVERIFIED)

    def verify_block(self, block_index: int) -> None:
        # Without its file, compaction has verified the block's rows, and moved them.
        with contextlib.suppress(FileNotFoundError), self._get_lock("block", block_index):
            if self._states[block_index] != BlockState.VERIFIED:
                self._read_block(block_index)

    def prefetch_block(self, block_index: int, is_needed: Callable[[], bool]) -> None:
        with self._get_lock("block", block_index):
            self._read_block(block_index)

    def _read_block(self, block_index: int) -> None:
        """Bring the block into the page cache, and verify it unless that was done."""
        file_index, index_in_file = self._layout.locate_block(block_index)
        first_block, stop_block = self._layout.file_offsets[file_index : file_index + 2].tolist()
        buffer = self._map_file(file_index)
        try:
            index = self._read_index(file_index, buffer)
            if index.file.is_indexed:
                offset, byte_count = index.blocks[index_in_file][:2]
                first_block, stop_block = block_index, block_index + 1
            else:  # its record batches have similar sizes
                byte_count = len(buffer) // (stop_block - first_block)
                offset = index_in_file * byte_count
            load_buffer(data := buffer[offset : offset + byte_count])
            if self._states[block_index] != BlockState.VERIFIED:
                if index.file.is_indexed:
                    index.verify_block(index_in_file, data)
                elif len(buffer) <= _MAX_UNINDEXED_BYTES:
                    index.verify_block(0, buffer)
                self._states[first_block:stop_block] = [BlockState.VERIFIED] * (stop_block - first_block)
        except CorruptDataError as error:
            raise CorruptDataError(f"{self._directory}/{error}; restore the file from a backup") from None


class MappedFiles(LocalFiles):
    """Maps all files at once. A block is a chunk of `table`, also in a file without an index."""

    def __init__(self, directory: Path, files: FileList, field: Field, row_count: int, states: SharedStates) -> None:
        self._buffers: list[Any] = []
        file_chunks = [self._read_chunks(directory, file, field) for file in files]
        whole_table = Table([chunk for chunks in file_chunks for chunk in chunks])
        self.table = Table([block.array for block in whole_table.slice_rows(0, row_count)])
        super().__init__(directory, files, field, row_count, states)
        file_offsets = np.cumsum([0, *map(len, file_chunks)])
        self._layout = BlockLayout(np.array(whole_table.chunk_offsets), file_offsets, self._layout.file_decoded_bytes)
        self.row_offsets = np.array(self.table.chunk_offsets, np.int64)
        self._states = states.get_array(len(whole_table.chunks))

    def _read_chunks(self, directory: Path, file: DataFile, field: Field) -> list[Any]:
        verify_file_size(directory, file)
        self._buffers.append(map_file(path := directory / file.name))
        schema, batches = read_arrow_batches(self._buffers[-1], path)
        if not schema.equals(get_file_schema(field)) or sum(map(len, batches)) != file.rows:
            raise ValueError(f"{path} does not match the schema and row count in the manifest")
        return [from_record_batch(batch, field) for batch in batches]

    def _map_file(self, file_index: int) -> Any:
        return self._buffers[file_index]

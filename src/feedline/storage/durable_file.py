"""Write an Arrow file, its checksums and its write-back to disk concurrently."""

import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from feedline.storage.block_index import Block

# Bounds the resident memory of a mapping.
_HASH_WINDOW_BYTES = 16 << 20
# A smaller amount is left to the final fsync, because each call also commits the file system's journal.
_MIN_SYNC_BYTES = 4 << 20
# An Arrow file starts with 8 bytes of magic, a 4-byte marker and the schema's 4-byte size.
_PREFIX_BYTES = 16
# It ends with the footer's 4-byte size and 6 bytes of magic.
_SUFFIX_BYTES = 10


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DurableArrowWriter:
    """Three threads write, hash and sync the batches, while the caller prepares the next one."""

    def __init__(self, path: Path, arrow_schema: Any, compression: str | None = None) -> None:
        self.path = path
        self.byte_count = 0
        # One for each batch. Complete once the file is closed.
        self.blocks: list[Block] = []
        self._compression = compression
        self._file = pa.OSFile(str(path), "wb")
        self._writer = pa.ipc.new_file(
            self._file, arrow_schema, options=pa.ipc.IpcWriteOptions(compression=compression)
        )
        self._hasher = xxhash.xxh3_128()
        self._write_executor, self._hash_executor, self._sync_executor = (ThreadPoolExecutor(1) for _ in range(3))
        self._pending_hash: Future[None] | None = None
        self._pending_write: Future[None] | None = None
        self._pending_sync: Future[None] | None = None
        self._synced_byte_count = 0

    def submit_batches(self, batches: Sequence[Any]) -> None:
        _wait_for_result(self._pending_write)
        self._pending_write = self._write_executor.submit(self._write_batches, batches)

    def _write_batches(self, batches: Sequence[Any]) -> None:
        written_batches = []
        for batch in batches:
            self._writer.write_batch(batch)
            decoded_bytes = pa.ipc.get_record_batch_size(batch) if self._compression else None
            written_batches.append((self._file.tell(), len(batch), decoded_bytes))
        file_size = self._file.tell()
        is_sync_idle = self._pending_sync is None or self._pending_sync.done()
        if is_sync_idle and file_size - self._synced_byte_count >= _MIN_SYNC_BYTES:
            _wait_for_result(self._pending_sync)  # the kernel reports a write-back error only once
            self._pending_sync = self._sync_executor.submit(fsync_path, self.path)
            self._synced_byte_count = file_size
        _wait_for_result(self._pending_hash)
        self._pending_hash = self._hash_executor.submit(self._hash_blocks, written_batches)

    def _hash_blocks(self, written_batches: list[tuple[int, int, int | None]]) -> None:
        if not self.blocks:  # Arrow writes the magic number and the schema message together with the first batch
            with self.path.open("rb", buffering=0) as file:
                self._hash_bytes(self._hasher, _PREFIX_BYTES + int.from_bytes(file.read(_PREFIX_BYTES)[-4:], "little"))
        for end_offset, row_count, decoded_bytes in written_batches:
            offset, size, hasher = self.byte_count, end_offset - self.byte_count, xxhash.xxh3_128()
            self._hash_bytes(hasher, end_offset)
            self.blocks.append(Block(offset, size, hasher.hexdigest(), row_count, decoded_bytes or size))

    def _hash_bytes(self, hasher: Any, end_offset: int) -> None:
        # Mapping the page cache copies nothing. A Python sink would acquire the GIL for each buffer of each column.
        with self.path.open("rb", buffering=0) as file:
            while self.byte_count < end_offset:
                offset = self.byte_count - self.byte_count % mmap.ALLOCATIONGRANULARITY
                length = min(end_offset - offset, _HASH_WINDOW_BYTES)
                with mmap.mmap(file.fileno(), length, offset=offset, access=mmap.ACCESS_READ) as mapping:
                    hasher.update(memoryview(mapping)[self.byte_count - offset :])
                self.byte_count = offset + length

    def close_file(self, create_trailer: Callable[[int], Sequence[Any]] = lambda offset: ()) -> None:
        """`create_trailer` returns buffers to insert at the given offset: after the stream, and before the footer."""
        if not self._file.closed:
            with self._file, self._sync_executor, self._hash_executor, self._write_executor:
                _wait_for_result(self._pending_write)
                self._writer.close()
                _wait_for_result(self._pending_hash)
            with self.path.open("r+b") as file:
                file.seek(-_SUFFIX_BYTES, os.SEEK_END)
                footer_offset = file.seek(-_SUFFIX_BYTES - int.from_bytes(file.read(4), "little"), os.SEEK_END)
                footer = file.read()
                file.seek(footer_offset)
                file.writelines([*create_trailer(footer_offset), footer])
            self._hash_bytes(self._hasher, self.path.stat().st_size)

    def sync_and_get_checksum(self) -> str:
        """Return the checksum of the bytes outside `blocks`."""
        self.close_file()
        _wait_for_result(self._pending_sync)
        fsync_path(self.path)
        return self._hasher.hexdigest()


def _wait_for_result(future: Future[None] | None) -> None:
    if future is not None:
        future.result()

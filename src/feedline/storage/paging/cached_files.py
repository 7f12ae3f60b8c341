"""Data files that cannot be mapped, because they are remote or compressed. Their blocks are read through the cache."""

import functools
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from feedline.storage.block_index import BlockIndex, decode_message
from feedline.storage.errors import CacheFullError
from feedline.storage.file_list import CorruptDataError, DataFile, FileList
from feedline.storage.layout import to_record_batch
from feedline.storage.paging.advice import load_buffer
from feedline.storage.paging.cache import POLL_SECONDS, BlockCache, CacheOptions, Content
from feedline.storage.paging.indexed_files import IndexedFiles
from feedline.storage.paging.retention import Priority
from feedline.storage.paging.tasks import DOWNLOAD_THREAD_COUNT, map_concurrently
from feedline.storage.remote.client import RemotePath
from feedline.storage.remote.commit_manifests import create_byte_reader
from feedline.storage.schema import Field

# A file of format version 1 or 2 is one block. Above this size it is not held in memory.
_MAX_REQUEST_BYTES = 16 << 20
_LARGE_FILE_ATTEMPTS = 3
# A reader of several blocks soon gives them up, and takes one at a time, so that readers never wait for each other.
SPACE_TIMEOUT_SECONDS, _GROUP_SPACE_TIMEOUT_SECONDS = 10.0, 0.3
# Each request for space makes all readers map their blocks again.
_READ_AHEAD_POLLS_PER_REQUEST = 20


class CachedFiles(IndexedFiles):
    def __init__(
        self, directory: Path | RemotePath, files: FileList, field: Field, row_count: int, options: CacheOptions
    ) -> None:
        super().__init__(files, create_byte_reader(directory), field, row_count)
        self._directory, self._options, self.is_remote = directory, options, isinstance(directory, RemotePath)
        self._identity = directory.identity if isinstance(directory, RemotePath) else str(directory)
        self.prefetch_thread_count = DOWNLOAD_THREAD_COUNT if self.is_remote else 4
        # Read-ahead and the readers share each mapping, and so its page faults.
        self._buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.cached_property
    def cache(self) -> BlockCache:
        return self._options.open_cache()

    def _locate_block(self, block_index: int) -> tuple[str, int, DataFile, int]:
        """Return the block's key, and its file and index in it. A key needs no request, and differs for any commit."""
        file_index, index_in_file = self._layout.locate_block(block_index)
        file = self.files[file_index]
        key = xxhash.xxh3_128_hexdigest(ascii((self._identity, file.name, file.xxh3_128, index_in_file)).encode())
        return key, file_index, file, index_in_file

    def _find_block(self, block_index: int) -> Any:
        if (buffer := self._buffers.get(block_index)) is not None:
            return buffer
        buffer = self.cache.find_block(self._locate_block(block_index)[0])
        return None if buffer is None else self._buffers.setdefault(block_index, buffer)

    def _fetch_block(self, block_index: int) -> Any:
        with self._get_lock("block", block_index):  # cheaper to wait for than the cache's file lock
            if (buffer := self._find_block(block_index)) is None:
                buffer = self._buffers.setdefault(block_index, self._download_block(block_index))
            return buffer

    def _download_block(self, block_index: int) -> Any:
        key, file_index, file, index_in_file = self._locate_block(block_index)
        index = self._get_index(file_index)
        block = index.blocks[index_in_file]
        if file.is_indexed or block.bytes <= _MAX_REQUEST_BYTES:
            fetch_content = functools.partial(self._fetch_content, index, index_in_file)
            return self.cache.load_block(key, block.decoded_bytes if file.compression else block.bytes, fetch_content)
        for attempt in range(_LARGE_FILE_ATTEMPTS, 0, -1):
            try:
                return self.cache.load_block(key, file.bytes, functools.partial(self._stream_file, file))
            except CorruptDataError:
                if attempt == 1:
                    raise

    def _fetch_content(self, index: BlockIndex, index_in_file: int) -> Content:
        block = index.blocks[index_in_file]
        if isinstance(self._directory, RemotePath):
            verify_block = functools.partial(index.verify_block, index_in_file)
            path = self._directory / index.file.name
            data = path.read_range(block.offset, block.offset + block.bytes, verify_block)
        else:
            data = index.read_block(self._read_bytes, index_in_file)
        if not index.file.compression:
            return Content(len(data), [data], block.xxh3_128)
        data = to_record_batch(index.decode_block(index_in_file, data, self._field)[0], self._field).serialize()
        return Content(len(data), [data], xxhash.xxh3_128_hexdigest(data))

    def _stream_file(self, file: DataFile) -> Content:
        def iter_pieces() -> Iterator[Any]:
            hasher = xxhash.xxh3_128()
            for offset in range(0, file.bytes, _MAX_REQUEST_BYTES):
                hasher.update(data := self._read_bytes(file.name, offset, min(file.bytes - offset, _MAX_REQUEST_BYTES)))
                yield data
            if hasher.hexdigest() != file.xxh3_128:
                raise CorruptDataError(f"{file.name} is corrupt: its checksum does not match the manifest")

        return Content(file.bytes, iter_pieces(), file.xxh3_128)

    def _load_blocks(self, block_indices: list[int]) -> list[list[Any]]:
        timeout = SPACE_TIMEOUT_SECONDS if len(block_indices) == 1 else _GROUP_SPACE_TIMEOUT_SECONDS

        def wait_for_block(block_index: int) -> Any:
            return self.cache.load_block_or_wait(functools.partial(self._fetch_block, block_index), timeout)

        buffers = {index: self._find_block(index) for index in block_indices}
        try:
            missing_indices = [index for index, buffer in buffers.items() if buffer is None]
            buffers.update(zip(missing_indices, map_concurrently(wait_for_block, missing_indices)))
            return [self._decode_block(index, buffers[index]) for index in block_indices]
        finally:
            buffers.clear()  # an error's traceback must not keep them pinned

    def _decode_block(self, block_index: int, buffer: Any) -> list[Any]:
        _, file_index, file, _ = self._locate_block(block_index)
        buffer = pa.foreign_buffer(buffer.address, len(buffer), buffer)  # keeps the entry of `_buffers` alive
        if not file.is_indexed:
            return self._get_index(file_index).decode_block(0, buffer, self._field)
        try:
            return [decode_message(buffer, self._field)]
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{file.name} does not match the schema in the manifest: {error}") from None

    def prefetch_block(self, block_index: int, is_needed: Callable[[], bool]) -> Any:
        poll_count = 0
        while is_needed():
            try:
                load_buffer(buffer := self._fetch_block(block_index))
                return buffer
            except CacheFullError:
                if poll_count % _READ_AHEAD_POLLS_PER_REQUEST == 0:
                    self.cache.request_space(Priority.REUSE)
            poll_count += 1
            time.sleep(POLL_SECONDS)
        return None

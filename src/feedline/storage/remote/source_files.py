"""Source files in object storage, which are downloaded ahead of their reader, into bounded temporary space."""

import collections
import contextlib
import hashlib
import io
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, Any

from feedline.storage.errors import InputError
from feedline.storage.remote.client import ObjectInfo, RemotePath
from feedline.storage.scratch_directory import get_scratch_directory

# The limit on the files ahead of the reader, and again on those behind it. The current and next files are exempt.
WINDOW_BYTES = 1 << 30
_WINDOW_FILES = 256
_THREAD_COUNT = 16
_HEADER_BUFFER_BYTES = 1 << 16


class UrlPath(PurePosixPath):
    """A URL without credentials, on which the logic for local names of splits, classes and partitions works."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)


class RemoteFile(UrlPath):
    """An object that readers use like a `Path`: opening it waits for its download. Create it with `from_object`."""

    location: RemotePath
    info: ObjectInfo
    # None in a derived path, such as `parent`, and while the source is not being read.
    downloads: "_Downloads | None" = None

    @classmethod
    def from_object(cls, location: RemotePath, info: ObjectInfo) -> "RemoteFile":
        file = cls(location.url)
        file.location, file.info = location, info
        return file

    def __fspath__(self) -> str:
        return str(self if self.downloads is None else self.downloads.wait_for_file(self))

    def open(self, mode: str = "rb") -> IO[Any]:
        return open(self, mode)

    def read_bytes(self) -> bytes:
        with open(self, "rb") as file:
            return file.read()


class _RangeReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.info.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        assert self._file.downloads is not None
        with self._file.downloads.record_failure():
            data = self._file.location.read_range(self._offset, min(self._offset + len(buffer), self._file.info.size))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def get_file_size(path: Path | RemoteFile) -> int:
    return path.info.size if isinstance(path, RemoteFile) else path.stat().st_size


def open_for_metadata(path: Path | RemoteFile) -> IO[bytes]:
    """Open a file of which only the header or footer will be read, without downloading the rest."""
    if isinstance(path, RemoteFile):
        return io.BufferedReader(_RangeReader(path), _HEADER_BUFFER_BYTES)
    return path.open("rb")


class _Downloads:
    def __init__(self, files: Sequence[RemoteFile]) -> None:
        self._files, self._indices = files, {file: index for index, file in enumerate(files)}
        self._directory = Path(tempfile.mkdtemp(dir=get_scratch_directory()))
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "feedline-sources")
        # In the order of their last use.
        self._futures = collections.OrderedDict[int, Future[Path]]()
        self._byte_count = 0
        self._lock = threading.Lock()
        self.failure: Exception | None = None

    @contextlib.contextmanager
    def record_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            raise

    def wait_for_file(self, file: RemoteFile) -> Path:
        index = self._indices[file]
        with self._lock:
            window_bytes = window_size = 0
            for next_index in range(index, min(index + _WINDOW_FILES, len(self._files))):
                window_bytes += (size := self._files[next_index].info.size)
                if window_bytes > WINDOW_BYTES and window_size > 1:
                    break
                if next_index not in self._futures:
                    self._futures[next_index] = self._executor.submit(self._download_file, next_index)
                    self._byte_count += size
                self._futures.move_to_end(next_index)
                window_size += 1
            future = self._futures[index]
            # A reader's threads may still be about to open the files just before this one.
            while len(self._futures) > window_size + 1 and (
                self._byte_count > 2 * WINDOW_BYTES or len(self._futures) > 4 * _WINDOW_FILES
            ):
                old_index, old_future = self._futures.popitem(last=False)
                self._byte_count -= self._files[old_index].info.size
                old_future.add_done_callback(_delete_download)
        with self.record_failure():
            return future.result()

    def _download_file(self, index: int) -> Path:
        file = self._files[index]
        with tempfile.NamedTemporaryFile(dir=self._directory, delete=False) as local_file:
            path = Path(local_file.name)
        e_tag = get_version(file.info)[1]
        digests = {e_tag}

        def verify_digest() -> None:
            """Without TLS, nothing else detects corruption in transit. An encrypted object's ETag is not its MD5."""
            if file.location.config.is_plain_http and re.fullmatch("[0-9a-f]{32}", e_tag):
                with path.open("rb") as download:
                    digest = hashlib.file_digest(download, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
                if digest not in digests:
                    digests.add(digest)
                    raise ValueError("its MD5 matches neither its ETag nor an earlier download")

        if get_version(file.location.download_to(path, verify_digest)) != get_version(file.info):
            raise InputError(f"{file} changed while it was read; run the operation again")
        return path

    def delete_files(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        shutil.rmtree(self._directory, ignore_errors=True)


def _delete_download(future: Future[Path]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().unlink(missing_ok=True)


def get_version(info: ObjectInfo) -> tuple[int, str]:
    """Return a value that changes with the content. Listings and replies quote the same ETag differently."""
    return info.size, info.e_tag.removeprefix("W/").strip('"') if info.e_tag else str(info.modified_time)


def read_with_downloads(paths: Sequence[Any], items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items`, a generator that reads `paths` in order, and download the remote ones for it.

    A failed download is raised as it is, even if the reader takes it for an invalid file and skips it.
    """
    files = [path for path in paths if isinstance(path, RemoteFile)]
    if not files:
        yield from items
        return
    downloads = _Downloads(files)
    for file in files:
        file.downloads = downloads
    try:
        with contextlib.closing(items):  # type: ignore[type-var]
            for item in items:
                if downloads.failure is not None:
                    break
                yield item
                del item
    except Exception:
        if downloads.failure is None:
            raise
    finally:
        downloads.delete_files()
    if downloads.failure is not None:
        raise downloads.failure

"""The size limit of the block cache, which all processes that use its directory enforce together.

A file has its full size before it is written, and is counted before it grows, so a kill can only make the recorded
usage too high. A scan of the directory corrects that.
"""

import contextlib
import errno
import functools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from feedline.storage.errors import CacheFullError

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_USAGE_NAME = ".usage"
_ALLOCATION_BYTES = 4096
# Allocating a file in advance slows its write, so it is done only where the write might find the disk full.
_MIN_SPARSE_FREE_BYTES = 8 << 30
MAX_DEFAULT_CACHE_BYTES = 256 << 30


@functools.cache
def get_boot_id() -> str:
    """Files are not synced, so what was written before a reboot is not trusted."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(uuid.uuid4())


def _round_up_size(byte_count: int) -> int:
    return -(-byte_count // _ALLOCATION_BYTES) * _ALLOCATION_BYTES


def create_size_error(directory: Path, max_bytes: int, byte_count: int, subject: str) -> CacheFullError:
    error = CacheFullError(
        f"the cache in {directory} has cache_bytes={max_bytes:,}, but {subject} has {byte_count:,} bytes; "
        "raise cache_bytes, or set cache_dir to a larger disk"
    )
    error.is_permanent = True
    return error


@contextlib.contextmanager
def open_locked(path: Path, flags: int = os.O_CREAT, waits: bool = False) -> Iterator[int | None]:
    """Yield a descriptor with an exclusive lock, or None if another has a lock or has just removed the file."""
    descriptor = os.open(path, os.O_RDWR | flags, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_locked = os.path.samestat(os.fstat(descriptor), os.stat(path))
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        yield descriptor if is_locked else None
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a concurrent fork may have inherited the descriptor
        os.close(descriptor)


class CacheSpace:
    def __init__(self, directory: Path, max_bytes: int | None) -> None:
        self._directory = directory
        self._used_bytes = 0
        # The access time and name of the files of the last scan, oldest last.
        self._candidates: list[tuple[int, str]] = []
        if max_bytes is None:
            with self.lock_usage():
                max_bytes = min((shutil.disk_usage(directory).free + self._used_bytes) // 2, MAX_DEFAULT_CACHE_BYTES)
        self.max_bytes = max_bytes

    @contextlib.contextmanager
    def lock_usage(self) -> Iterator[int]:
        """Exclude the other threads and processes, and load the usage."""
        while True:
            with open_locked(self._directory / _USAGE_NAME, waits=True) as descriptor:
                if descriptor is not None:
                    boot_id, _, usage = os.pread(descriptor, 128, 0).decode("ascii", "replace").partition(" ")
                    if boot_id == get_boot_id() and usage.isdigit():
                        self._used_bytes = int(usage)
                    else:
                        self._scan_files()
                    yield descriptor
                    return

    def _scan_files(self) -> None:
        self._candidates, self._used_bytes = [], 0
        for entry in os.scandir(self._directory):
            with contextlib.suppress(FileNotFoundError):
                if not entry.name.startswith("."):
                    self._candidates.append((entry.stat().st_atime_ns, entry.name))
                    self._used_bytes += _round_up_size(entry.stat().st_size)
        self._candidates.sort(reverse=True)

    def _evict_file(self) -> bool:
        """Delete the least recently used file that nobody has locked. Return False if there is none."""
        while self._candidates:
            access_time, name = self._candidates.pop()
            with contextlib.suppress(FileNotFoundError), open_locked(self._directory / name, 0) as descriptor:
                if descriptor is not None and (status := os.fstat(descriptor)).st_atime_ns == access_time:
                    os.unlink(self._directory / name)
                    self._used_bytes -= _round_up_size(status.st_size)
                    return True
        return False

    def resize_file(self, descriptor: int, byte_count: int) -> None:
        """Give a locked file of the cache `byte_count` bytes on disk, after evicting others as needed."""
        if _round_up_size(byte_count) > self.max_bytes:
            raise create_size_error(self._directory, self.max_bytes, _round_up_size(byte_count), "one block")
        with self.lock_usage() as usage_descriptor:
            added_bytes = _round_up_size(byte_count) - _round_up_size(os.fstat(descriptor).st_size)
            is_scanned = False
            while True:
                is_within_limit = self._used_bytes + added_bytes <= self.max_bytes or added_bytes <= 0
                if is_within_limit and self._allocate_bytes(usage_descriptor, descriptor, byte_count, added_bytes):
                    return
                if not self._evict_file():
                    if is_scanned:
                        break
                    self._scan_files()
                    is_scanned = True
            with contextlib.suppress(OSError):
                self._write_usage(usage_descriptor, self._used_bytes)
            free_bytes = shutil.disk_usage(self._directory).free
            reason = f"its disk is full ({free_bytes:,} bytes free)" if is_within_limit else "raise cache_bytes"
            raise CacheFullError(
                f"the cache in {self._directory} has cache_bytes={self.max_bytes:,}, but needs "
                f"{self._used_bytes + added_bytes:,} bytes at once: {self._used_bytes:,} for blocks that are in use, "
                f"and {added_bytes:,} for the next; {reason}" + "; free some space, or set cache_dir" * is_within_limit
            )

    def delete_file(self, descriptor: int, path: Path) -> None:
        with self.lock_usage() as usage_descriptor:
            path.unlink()
            self._write_usage(usage_descriptor, self._used_bytes - _round_up_size(os.fstat(descriptor).st_size))

    def _write_usage(self, usage_descriptor: int, used_bytes: int) -> None:
        os.pwrite(usage_descriptor, f"{get_boot_id()} {max(used_bytes, 0):020}".encode(), 0)

    def _allocate_bytes(self, usage_descriptor: int, descriptor: int, byte_count: int, added_bytes: int) -> bool:
        """Return False if the disk is full."""
        previous_size = os.fstat(descriptor).st_size
        try:
            self._write_usage(usage_descriptor, self._used_bytes + max(added_bytes, 0))
            os.ftruncate(descriptor, byte_count)
            if hasattr(os, "posix_fallocate") and shutil.disk_usage(self._directory).free < _MIN_SPARSE_FREE_BYTES:
                os.posix_fallocate(descriptor, 0, byte_count)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                os.ftruncate(descriptor, previous_size)
                return False
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # the file system cannot allocate in advance
                raise
        if added_bytes < 0:
            self._write_usage(usage_descriptor, self._used_bytes + added_bytes)
        return True

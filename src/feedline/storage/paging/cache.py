"""The disk cache of decoded blocks, which a node's processes share.

A block is a file: its content, and then that content's checksum. A mapping holds a shared lock on its file, which
pins it until the last array over it is freed or the process dies. A download holds an exclusive lock on
`<key>.partial`, so that others wait for it.
"""

import contextlib
import dataclasses
import gc
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from feedline.storage.cache_directory import create_cache_directory, parse_cache_directory
from feedline.storage.errors import CacheFullError
from feedline.storage.paging.cache_space import CacheSpace, get_boot_id, open_locked
from feedline.storage.paging.retention import Priority, release_retained

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_CHECKSUM_BYTES = 32
# Its modification time tells other processes to release blocks, and its size is the `Priority` up to which they do.
_PRESSURE_NAME = ".pressure"
POLL_SECONDS = 0.05
_DOWNLOAD_WAIT_SECONDS = 600.0


@dataclasses.dataclass(frozen=True)
class CacheOptions:
    """The arguments `cache_dir` and `cache_bytes`. Defaults are resolved on the machine that reads."""

    directory: str | os.PathLike[str] | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.directory:  # the working directory may change before the first read
            object.__setattr__(self, "directory", parse_cache_directory(self.directory))
        if self.max_bytes is not None:
            object.__setattr__(self, "max_bytes", _parse_byte_count(self.max_bytes, "cache_bytes"))

    def open_cache(self) -> "BlockCache":
        if fcntl is None:
            raise OSError("remote and compressed stores require file locks (fcntl), which this platform lacks")
        max_bytes, variable = self.max_bytes, os.environ.get("FEEDLINE_CACHE_BYTES")
        if max_bytes is None and variable:
            max_bytes = _parse_byte_count(int(variable) if variable.isdigit() else variable, "FEEDLINE_CACHE_BYTES")
        key = create_cache_directory(self.directory) / f"blocks-{os.getuid()}", max_bytes
        return _caches.get(key) or _caches.setdefault(key, BlockCache(*key))


DEFAULT_CACHE = CacheOptions()


def _parse_byte_count(value: Any, name: str) -> int:
    is_integer = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_integer or value <= 0:
        raise ValueError(f"{name} must be a positive number of bytes, such as 50 * 2**30; found {value!r}")
    return int(value)


class Content(NamedTuple):
    """A block's verified bytes. `pieces` may still raise an error instead of ending."""

    byte_count: int
    pieces: Iterable[Any]
    xxh3_128: str


class BlockCache:
    def __init__(self, directory: Path, max_bytes: int | None) -> None:
        self.directory = directory
        self._create_directory()
        self._space = CacheSpace(directory, max_bytes)
        self.max_bytes = self._space.max_bytes
        self._monitor_pid: int | None = None

    def _create_directory(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        status = self.directory.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise PermissionError(f"{self.directory} is a link, or belongs to another user; set another cache_dir")
        if status.st_mode & 0o077:
            self.directory.chmod(0o700)

    def find_block(self, key: str) -> Any:
        """Return the block as a mapped Arrow buffer, which pins it, or None if it is absent or damaged."""
        path = os.path.join(self.directory, key)
        try:
            file = pa.memory_map(path)
        except FileNotFoundError:
            return None
        self._start_monitor()
        with file:
            fcntl.flock(file.fileno(), fcntl.LOCK_SH)
            status, buffer = os.fstat(file.fileno()), file.read_buffer()
            if not status.st_nlink:  # evicted since it was opened
                return None
            content = buffer[: max(len(buffer) - _CHECKSUM_BYTES, 0)]
            is_unchanged = status.st_mtime_ns % 10**9 == _compute_stamp(key)
            if not is_unchanged and buffer[len(content) :].to_pybytes() != xxhash.xxh3_128_hexdigest(content).encode():
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                return None
            _stamp_file(file.fileno(), key)
            return content

    def load_block(self, key: str, byte_count: int, fetch_content: Callable[[], Content]) -> Any:
        """Like `find_block`, but an absent block of about `byte_count` bytes is fetched, by one process only."""
        partial_path, started = self.directory / f"{key}.partial", time.monotonic()
        while (buffer := self.find_block(key)) is None:
            if not self.directory.exists():  # the user cleared the cache
                self._create_directory()
            with open_locked(partial_path) as descriptor:
                if descriptor is not None:
                    try:
                        if (buffer := self.find_block(key)) is None:
                            self._write_block(descriptor, partial_path, byte_count, fetch_content)
                            buffer = self.find_block(key)
                    finally:
                        self._discard_partial_file(descriptor, partial_path)
                    if buffer is not None:
                        return buffer
            if (seconds := time.monotonic() - started) > _DOWNLOAD_WAIT_SECONDS:
                raise TimeoutError(f"another process has been downloading {partial_path} for {seconds:.0f} seconds")
            time.sleep(min(0.002 + seconds / 8, POLL_SECONDS))
        return buffer

    def _write_block(self, descriptor: int, path: Path, byte_count: int, fetch_content: Callable[[], Content]) -> None:
        self._space.resize_file(descriptor, byte_count + _CHECKSUM_BYTES)
        content = fetch_content()
        if content.byte_count != byte_count:
            self._space.resize_file(descriptor, content.byte_count + _CHECKSUM_BYTES)
        with open(descriptor, "wb", closefd=False) as file:
            file.writelines(content.pieces)
            file.write(content.xxh3_128.encode())
        _stamp_file(descriptor, path.stem)
        # A scan could otherwise miss the file under both names, or evict it while its lock is converted.
        with contextlib.suppress(FileNotFoundError), self._space.lock_usage():
            if os.fstat(descriptor).st_nlink:
                path.rename(path.with_suffix(""))
                fcntl.flock(descriptor, fcntl.LOCK_SH)

    def _discard_partial_file(self, descriptor: int, path: Path) -> None:
        with contextlib.suppress(OSError):  # a file that remains is evicted like any other
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                self._space.delete_file(descriptor, path)

    def load_block_or_wait(self, load_block: Callable[[], Any], timeout: float) -> Any:
        """Call `load_block` until there is space, while asking all processes to release what they do not use."""
        started, is_collected = time.monotonic(), False
        while True:
            try:
                return load_block()
            except CacheFullError as error:
                if (seconds := time.monotonic() - started) >= timeout or error.is_permanent:
                    raise
            self.request_space(Priority.REUSE if seconds < 3 * POLL_SECONDS else Priority.READ_AHEAD)
            if seconds > 1 and not is_collected:
                is_collected = gc.collect() >= 0  # a traceback in a reference cycle may hold blocks
            time.sleep(min(seconds, POLL_SECONDS))

    def request_space(self, priority: Priority) -> None:
        release_retained(priority)
        with contextlib.suppress(OSError), open_locked(self.directory / _PRESSURE_NAME) as descriptor:
            if descriptor is not None:
                os.ftruncate(descriptor, priority)
                os.utime(descriptor, ns=(time.time_ns(),) * 2)

    def _start_monitor(self) -> None:
        if self._monitor_pid != os.getpid():
            self._monitor_pid, path = os.getpid(), self.directory / _PRESSURE_NAME
            arguments = weakref.ref(self), path, _read_pressure(path)
            threading.Thread(target=_monitor_pressure, args=arguments, name="feedline-cache", daemon=True).start()


_caches: weakref.WeakValueDictionary[tuple[Path, int | None], BlockCache] = weakref.WeakValueDictionary()


def _compute_stamp(key: str) -> int:
    """Return the nanoseconds of the modification time of a file that is verified, and unchanged since this boot."""
    return xxhash.xxh3_64_intdigest(f"{key} {get_boot_id()}".encode()) % 10**9


def _stamp_file(descriptor: int, key: str) -> None:
    now = time.time_ns()
    # An access time that is not the newest of the three would be updated by the next read.
    os.utime(descriptor, ns=(now + 10**9, now - now % 10**9 + _compute_stamp(key)))


def _read_pressure(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_size


def _monitor_pressure(cache: "weakref.ref[BlockCache]", path: Path, last_pressure: tuple[int, int]) -> None:
    """An idle process must release its blocks too, so this cannot be left to its next read."""
    while cache() is not None:
        time.sleep(POLL_SECONDS)
        if (pressure := _read_pressure(path)) != last_pressure:
            last_pressure = pressure
            release_retained(pressure[1])

"""Large computed arrays, kept as files in the cache directory, so that ranks share them and later runs reuse them."""

import contextlib
import json
import mmap
import os
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import numpy as np
import xxhash

from feedline.batch.allocators import align_size
from feedline.storage.cache_directory import create_cache_directory
from feedline.tree.dtype_names import Array

# The size and dtype name of each 1-D array.
ArraySpecs = Sequence[tuple[int, str]]
# Calls its argument once to allocate the arrays, and fills and returns them.
ArrayBuilder = Callable[[Callable[[ArraySpecs], list[Array]]], list[Array]]

# A file starts with the checksum of all later bytes, and the specs as JSON.
_CHECKSUM_BYTES, _HEADER_BYTES = 16, 4096
_MAX_UNUSED_SECONDS = 30 * 24 * 3600


def allocate_arrays(specs: ArraySpecs) -> list[Array]:
    return [np.empty(size, dtype) for size, dtype in specs]


def load_cached_arrays(key: str, build_arrays: ArrayBuilder) -> list[Array]:
    """Return the arrays that `key` identifies, memory-mapped. If their file is absent or corrupt, build it."""
    try:
        directory = create_cache_directory(None) / "plans"
        directory.mkdir(0o700, exist_ok=True)
        path = directory / key
        with contextlib.suppress(FileNotFoundError, ValueError):
            return _open_file(path)
        with filelock.FileLock(directory / f"{key}.lock"):  # ranks that start together wait here for the first one
            try:
                return _open_file(path)
            except (FileNotFoundError, ValueError):
                path.unlink(missing_ok=True)
            _delete_unused_files(directory)
            _write_file(path, build_arrays)
        return _open_file(path, verify=False)
    except OSError as error:
        warnings.warn(
            f"the plan cannot be cached ({error}), so each process computes and holds its own; "
            "set FEEDLINE_CACHE_DIR to a writable directory",
            stacklevel=1,
        )
        return build_arrays(allocate_arrays)


def _get_offsets(specs: ArraySpecs) -> list[int]:
    byte_counts = [align_size(size * np.dtype(dtype).itemsize) for size, dtype in specs]
    return [_HEADER_BYTES + sum(byte_counts[:index]) for index in range(len(specs) + 1)]


def _view_arrays(buffer: mmap.mmap, specs: ArraySpecs) -> list[Array]:
    return [np.frombuffer(buffer, dtype, size, offset) for (size, dtype), offset in zip(specs, _get_offsets(specs))]


def _compute_checksum(buffer: mmap.mmap) -> bytes:
    return xxhash.xxh3_128_digest(memoryview(buffer)[_CHECKSUM_BYTES:])


def _open_file(path: Path, verify: bool = True) -> list[Array]:
    with path.open("rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if verify and buffer[:_CHECKSUM_BYTES] != _compute_checksum(buffer):
        raise ValueError(f"{path} does not match its checksum")
    with contextlib.suppress(OSError):  # a read-only cache is still usable
        os.utime(path)
    return _view_arrays(buffer, json.loads(buffer[_CHECKSUM_BYTES:_HEADER_BYTES]))


def _write_file(path: Path, build_arrays: ArrayBuilder) -> None:
    # Where locks are local to each node, several nodes write at once.
    partial_path = path.with_name(f"{path.name}.{socket.gethostname()}.partial")
    buffers = []

    def allocate_in_file(specs: ArraySpecs) -> list[Array]:
        size = _get_offsets(specs)[-1]
        with partial_path.open("w+b") as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # otherwise, a full disk kills the process with SIGBUS
                os.posix_fallocate(file.fileno(), 0, size)
            buffers.append(mmap.mmap(file.fileno(), size))
        buffers[0][_CHECKSUM_BYTES:_HEADER_BYTES] = json.dumps(specs).encode().ljust(_HEADER_BYTES - _CHECKSUM_BYTES)
        return _view_arrays(buffers[0], specs)

    try:
        build_arrays(allocate_in_file)
        buffers[0][:_CHECKSUM_BYTES] = _compute_checksum(buffers[0])
        buffers[0].close()
        if not path.exists():  # on a network file system, replacing it would invalidate another node's mapping
            partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def _delete_unused_files(directory: Path) -> None:
    for path in directory.iterdir():
        with contextlib.suppress(OSError):
            if path.suffix != ".lock" and time.time() - path.stat().st_mtime > _MAX_UNUSED_SECONDS:
                path.unlink()

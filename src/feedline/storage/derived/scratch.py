"""Temporary files that are written on first use, once for a process and all of its workers."""

import os
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa

from feedline.storage.scratch_directory import get_scratch_directory, is_own_directory


def _delete_files(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        for suffix in ("", ".lock"):
            path.with_suffix(suffix).unlink(missing_ok=True)


class ScratchFile:
    """A reserved file name. Forked and pickled copies share the file, which is deleted with the original."""

    def __init__(self) -> None:
        self._reserve_path()

    def _reserve_path(self) -> None:
        self._path = get_scratch_directory() / uuid.uuid4().hex
        weakref.finalize(self, _delete_files, self._path, os.getpid())

    def map_content(self, write_content: Callable[[Any], None]) -> Any:
        """Return the file as a memory-mapped Arrow buffer. If it does not exist, `write_content(sink)` writes it."""
        if not is_own_directory(self._path.parent):  # this is a copy, and the original's process has exited
            self._reserve_path()
        partial_path = self._path.with_suffix(".partial")
        with filelock.FileLock(self._path.with_suffix(".lock")):
            try:
                if not self._path.exists():
                    with pa.OSFile(str(partial_path), "wb") as sink:
                        write_content(sink)
                    partial_path.rename(self._path)
                with pa.memory_map(str(self._path)) as file:
                    return file.read_buffer()
            except OSError as error:
                error.add_note(f"while writing a view's columns to {self._path.parent}; TMPDIR sets its location")
                raise
            finally:
                partial_path.unlink(missing_ok=True)

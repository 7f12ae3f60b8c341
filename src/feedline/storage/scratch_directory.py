"""The temporary directory of a process."""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import filelock

_DIRECTORY_PREFIX = "feedline-views-"
_OWNER_LOCK_NAME = "owner.lock"
# Created once the directory is locked. Until then, an unlocked directory is not abandoned.
_READY_FILE_NAME = "ready"


class _ScratchDirectory:
    """A directory that is locked while its process lives, so that a later process can delete it after a kill."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        for path in filter(is_own_directory, parent.glob(_DIRECTORY_PREFIX + "*")):
            if (path / _READY_FILE_NAME).exists():
                with contextlib.suppress(OSError), filelock.FileLock(path / _OWNER_LOCK_NAME, timeout=0):
                    shutil.rmtree(path, ignore_errors=True)
        self.path = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
        self._lock = filelock.FileLock(self.path / _OWNER_LOCK_NAME, thread_local=False)
        self._lock.acquire()
        (self.path / _READY_FILE_NAME).touch()
        weakref.finalize(self, _delete_directory, self.path, os.getpid())


_directories: list[_ScratchDirectory] = []


def get_scratch_directory() -> Path:
    if not _directories or not is_own_directory(_directories[-1].path):
        _directories.append(_ScratchDirectory())
    return _directories[-1].path


def is_own_directory(path: Path) -> bool:
    try:
        return path.lstat().st_uid == (os.getuid() if hasattr(os, "getuid") else 0)
    except FileNotFoundError:
        return False


def _delete_directory(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(path, ignore_errors=True)

"""The commit protocol: a compare-and-swap of the manifest, which is correct even if the write lock has no effect.

A transaction's record is a file that marks the data files with its ID as uncommitted. The commit renames the record to
the manifest, so one atomic step publishes those files and removes the mark. The record's name holds its state; another
writer that renames it thereby makes its commit fail.
"""

import contextlib
import dataclasses
import fnmatch
import os
import platform
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

import xxhash

from feedline.storage.durable_file import fsync_path
from feedline.storage.manifest import BACKUP_NAME, MANIFEST_NAME, UNCOMMITTED_SUFFIX, Manifest, read_manifest_bytes

# A writer that cannot be shown to have exited is presumed dead once none of its files has changed for this long.
ABANDONED_AFTER_SECONDS = 24 * 3600
# Holds the records and temporary files, so that finding them does not list the data files. Absent between writes.
RECORD_DIRECTORY_NAME = "transactions" + UNCOMMITTED_SUFFIX
_MAX_COMMIT_ATTEMPTS = 100
_RECORD_STATES = ("pending", "prepared", "aborted")
_OWNED_FILE_PATTERN = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})-(\d{1,9})\.(\w+)" + re.escape(UNCOMMITTED_SUFFIX))
_active_transaction_ids: set[str] = set()


class CommitConflictError(OSError):
    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"another writer modified {directory} during this operation, because the file system's locks did not "
            "exclude it; nothing was committed, so run the operation again"
        )


def _get_host_id() -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(platform.node()))


@dataclasses.dataclass(frozen=True)
class CommitRecord:
    directory: Path
    # In format version 2, this is `directory`.
    record_directory: Path
    transaction_id: str
    host_id: str
    pid: int

    @classmethod
    def create_in(cls, directory: Path) -> Self:
        record = cls(directory, directory / RECORD_DIRECTORY_NAME, secrets.token_hex(4), _get_host_id(), os.getpid())
        _active_transaction_ids.add(record.transaction_id)
        record._create_file("pending", b"")
        return record

    def _create_file(self, label: str, content: bytes) -> None:
        for attempt_number in range(1, _MAX_COMMIT_ATTEMPTS + 1):
            try:  # another writer removes the directory whenever it is empty
                with contextlib.suppress(FileExistsError, PermissionError):
                    self.record_directory.mkdir()
                    shutil.copymode(self.directory, self.record_directory)  # other users must be able to abort a record
                self.get_path(label).write_bytes(content)
                return
            except FileNotFoundError:
                if attempt_number == _MAX_COMMIT_ATTEMPTS:
                    raise

    def get_path(self, label: str) -> Path:
        """Return the path of the record if `label` is a state, or else of a temporary file of this transaction."""
        return self.record_directory / f"{self.transaction_id}-{self.host_id}-{self.pid}.{label}{UNCOMMITTED_SUFFIX}"

    def _change_state(self, old_state: str, new_state: Literal["pending", "prepared", "aborted"]) -> bool:
        try:
            self.get_path(old_state).replace(self.get_path(new_state))
        except FileNotFoundError:
            return False
        return True

    def swap_manifest(self, expected_content: bytes | None, new_content: bytes) -> None:
        """Replace the manifest with `new_content` if it is still `expected_content`; else raise an error."""
        try:
            with self.get_path("pending").open("r+b") as file:  # "wb" would recreate an aborted record
                file.write(new_content)
                file.flush()
                os.fsync(file.fileno())
        except FileNotFoundError:
            raise CommitConflictError(self.directory) from None
        fsync_path(self.directory)  # the data files' directory entries must be durable before a manifest lists them
        for _ in range(_MAX_COMMIT_ATTEMPTS):
            if not self._change_state("pending", "prepared"):
                break
            # A writer that prepared earlier has either committed, which the comparison detects, or is now unable to.
            for record in find_records(self.directory, (), ["prepared"]) - {self}:
                record._change_state("prepared", "pending")
            if read_manifest_bytes(self.directory) != expected_content:
                break
            try:
                self.get_path("prepared").replace(self.directory / MANIFEST_NAME)
                return
            except FileNotFoundError:
                time.sleep(secrets.randbelow(20) / 1000)  # `random` would advance the user's generator
        raise CommitConflictError(self.directory)

    def write_backup(self, content: bytes) -> None:
        self._create_file("backup", content)
        change_time_ns = (self.directory / MANIFEST_NAME).stat().st_ctime_ns
        with contextlib.suppress(OSError):  # without this time, `is_latest_manifest` is False
            os.utime(self.get_path("backup"), ns=(change_time_ns, change_time_ns))
        self.get_path("backup").replace(self.directory / BACKUP_NAME)

    def _list_temporary_files(self) -> list[Path]:
        return [
            self.record_directory / name
            for name in fnmatch.filter(_list_names(self.record_directory), self.get_path("*").name)
        ]

    def delete_uncommitted_files(self) -> None:
        """Abort the transaction unless it has committed, and delete its files that are not committed."""
        _active_transaction_ids.discard(self.transaction_id)
        is_aborted = any(self._change_state(state, "aborted") for state in ("pending", "prepared"))
        record_paths = set(map(self.get_path, _RECORD_STATES))
        for path in set(self._list_temporary_files()) - record_paths:
            path.unlink(missing_ok=True)
        if is_aborted or self.get_path("aborted").exists():
            paths = list(self.directory.glob(f"*-{self.transaction_id}.*"))  # data files, pages and leases
            if paths and not self._is_any_listed(paths):
                for path in paths:
                    path.unlink(missing_ok=True)
            self.get_path("aborted").unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it has another transaction's files
            (self.directory / RECORD_DIRECTORY_NAME).rmdir()

    def _is_any_listed(self, paths: list[Path]) -> bool:
        """A copy of a store that was made during a commit can have both the record and the new manifest."""
        if not (self.directory / MANIFEST_NAME).exists():
            return False
        return not Manifest.read_from(self.directory).get_known_file_names().isdisjoint(path.name for path in paths)

    def is_abandoned(self) -> bool:
        """Return whether the writer is dead. The caller holds the write lock, which may be local to this host."""
        if self.host_id == _get_host_id():
            if self.pid == os.getpid():  # a restarted container reuses the PID
                return self.transaction_id not in _active_transaction_ids
            if os.name != "posix" or not _is_process_running(self.pid):
                return True
        with contextlib.suppress(FileNotFoundError):  # the writer has just renamed a file
            modification_times = [path.stat().st_mtime for path in self._list_temporary_files()]
            return time.time() - max(modification_times, default=time.time()) > ABANDONED_AFTER_SECONDS
        return False


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _list_names(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def find_records(
    directory: Path, names: Iterable[str], labels: Iterable[str] | None = _RECORD_STATES
) -> set[CommitRecord]:
    """Return the transactions that own a file with one of `labels`, or with any label if it is None.

    Those of format version 2 are found only among `names`, a listing of `directory`.
    """
    listings = {directory: names, directory / RECORD_DIRECTORY_NAME: _list_names(directory / RECORD_DIRECTORY_NAME)}
    return {
        CommitRecord(directory, record_directory, match[1], match[2], int(match[3]))
        for record_directory, listing in listings.items()
        for match in map(_OWNED_FILE_PATTERN.fullmatch, listing)
        if match and (labels is None or match[4] in labels)
    }


def delete_abandoned_files(directory: Path, names: Sequence[str]) -> None:
    """Those of earlier format versions are found only among `names`, a listing of `directory`."""
    for record in find_records(directory, names, None):
        if record.is_abandoned():
            record.delete_uncommitted_files()
    for name in set(names) - {RECORD_DIRECTORY_NAME}:
        if name.endswith(UNCOMMITTED_SUFFIX) and not _OWNED_FILE_PATTERN.fullmatch(name):  # from format version 1
            (directory / name).unlink(missing_ok=True)


def is_latest_manifest(directory: Path, content: bytes) -> bool:
    """Return whether the manifest has `content`, and has been neither edited nor replaced since it was committed.

    The backup's modification time is the manifest's change time at the commit, which no copy can reproduce.
    """
    try:
        is_unchanged = (directory / BACKUP_NAME).stat().st_mtime_ns == (directory / MANIFEST_NAME).stat().st_ctime_ns
        return is_unchanged and (directory / BACKUP_NAME).read_bytes() == content
    except OSError:
        return False

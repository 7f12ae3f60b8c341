"""Atomic changes to a store."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa

from feedline.storage.block_index import serialize_index
from feedline.storage.commit_record import CommitConflictError, CommitRecord, delete_abandoned_files, is_latest_manifest
from feedline.storage.durable_file import DurableArrowWriter, fsync_path
from feedline.storage.file_list import (
    DATA_FILE_PATTERN,
    PAGE_PATTERN,
    DataFile,
    LocalReader,
    encode_block_rows,
    format_file_name,
)
from feedline.storage.integrity import read_verified_manifest, verify_file_size
from feedline.storage.layout import get_file_schema, to_record_batch
from feedline.storage.leases import create_lease_file
from feedline.storage.length_collector import LengthCollector
from feedline.storage.manifest import (
    MANIFEST_NAME,
    UNCOMMITTED_SUFFIX,
    Manifest,
    is_store_directory,
    read_manifest_bytes,
)
from feedline.storage.schema import Field
from feedline.storage.successor import create_successor

FILE_BYTES = 1 << 30
# The lengths of a file stay in memory until it is closed.
_MAX_LENGTH_BYTES = 16 << 20
LOCK_FILE_NAME = ".lock"
_MAX_LOCK_ATTEMPTS = 100
_logger = logging.getLogger(__name__)


class StagedFile:
    """A data file that is not yet listed in a manifest."""

    def __init__(self, path: Path, field: Field, compression: str | None = None) -> None:
        self.path, self.field, self.compression, self.row_count = path, field, compression, 0
        self._writer = DurableArrowWriter(path, get_file_schema(field), compression)
        self._lengths = LengthCollector(field)
        self._index: tuple[int, int, str] | None = None
        self._byte_count = 0

    @property
    def is_full(self) -> bool:
        return self.row_count > 0 and (self._byte_count >= FILE_BYTES or self._lengths.byte_count >= _MAX_LENGTH_BYTES)

    def append_blocks(self, chunks: Sequence[tuple[Any, int]]) -> None:
        """Write each pair of a chunk and its size in a background thread, while the caller encodes the next ones."""
        if chunks := [(chunk, byte_count) for chunk, byte_count in chunks if len(chunk)]:
            self._writer.submit_batches([to_record_batch(chunk, self.field) for chunk, _ in chunks])
        for chunk, byte_count in chunks:
            self._lengths.append_chunk(chunk, byte_count)
            self.row_count += len(chunk)
            self._byte_count += byte_count

    def _create_trailer(self, offset: int) -> list[Any]:
        buffers, self._index = serialize_index(offset, self._writer.blocks, self._lengths.pop_lengths())
        return buffers

    def close_file(self) -> None:
        self._writer.close_file(self._create_trailer)

    def read_batches(self) -> Iterator[Any]:
        return read_record_batches(self.path)

    def discard_file(self) -> None:
        self.close_file()
        self.path.unlink()

    def create_entry(self, name: str) -> DataFile:
        """Close and sync the file, and return the entry that it has once it is moved to `name`."""
        self.close_file()
        checksum, blocks = self._writer.sync_and_get_checksum(), self._writer.blocks
        return DataFile(
            name,
            self.row_count,
            self._writer.byte_count,
            checksum,
            index=self._index,
            block_rows=encode_block_rows([block.rows for block in blocks]),
            compression=self.compression,
            decoded_bytes=self._writer.byte_count + sum(block.decoded_bytes - block.bytes for block in blocks),
        )


def is_small_file(file: DataFile) -> bool:
    """Return whether `file` is less than half full, and cannot have ended at the limit on its lengths."""
    may_have_max_lengths = file.rows >= _MAX_LENGTH_BYTES // 64 and file.decoded_bytes >= 4 * _MAX_LENGTH_BYTES
    return file.decoded_bytes < FILE_BYTES // 2 and not may_have_max_lengths


def read_record_batches(path: Path) -> Iterator[Any]:
    """Read an Arrow file without memory-mapping it, so that only one record batch is resident at a time."""
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)


class StagingArea:
    """Creates the files of one writer. `get_path` maps a label to the path of a temporary file."""

    def __init__(self, get_path: Callable[[str], Path]) -> None:
        self._get_path = get_path
        self._staged_files: list[StagedFile] = []

    def stage_file(self, field: Field, compression: str | None = None) -> StagedFile:
        self._staged_files.append(StagedFile(self._get_path(str(len(self._staged_files))), field, compression))
        return self._staged_files[-1]

    def close_files(self) -> None:
        """Stop the threads of the files that are still open, before they are deleted."""
        for staged_file in self._staged_files:
            with contextlib.suppress(OSError, pa.ArrowException):  # the disk may be full
                staged_file.close_file()


class Transaction(StagingArea):
    """At most one commit. The caller holds the write lock."""

    def __init__(self, directory: Path, always_scan: bool = False) -> None:
        self.directory = directory
        # Read first: if another commit intervenes, the comparison in `swap_manifest` fails.
        self._base_content = read_manifest_bytes(directory)
        self.base_manifest = None if always_scan else self._parse_trusted_manifest()
        needs_scan = self.base_manifest is None
        if needs_scan:
            self.base_manifest = read_verified_manifest(directory)
        self.is_committed = False
        delete_abandoned_files(directory, os.listdir(directory) if needs_scan else ())
        self.record = CommitRecord.create_in(directory)
        super().__init__(self.record.get_path)

    def _parse_trusted_manifest(self) -> Manifest | None:
        """Return the manifest if the directory is too large to list in each commit, and nothing has replaced it."""
        if self._base_content is None or not is_latest_manifest(self.directory, self._base_content):
            return None
        manifest = Manifest.parse(self._base_content, LocalReader(self.directory), self.directory)
        return manifest if any(files.pages for files in manifest.get_files_by_origin().values()) else None

    def finalize_file(self, staged_file: StagedFile, split: str, file_index: int) -> DataFile:
        """Close, sync and rename `staged_file`, and return its manifest entry."""
        name = format_file_name(split, file_index, self.record.transaction_id)
        return self.add_file(staged_file.path, staged_file.create_entry(name), split, file_index)

    def add_file(self, path: Path, file: DataFile, split: str, file_index: int) -> DataFile:
        """Move the synced file at `path`, which `file` describes, into the store, and return its entry there."""
        name = format_file_name(split, file_index, self.record.transaction_id)
        while self._has_file(name):  # different splits can have the same label
            name = name.replace("-", "_-", 1)
        path.rename(self.directory / name)
        return dataclasses.replace(file, name=name)

    def _has_file(self, name: str) -> bool:
        return (self.directory / name).exists()

    def commit_manifest(self, manifest: Manifest) -> Manifest:
        """Publish the splits of `manifest`, and return the stored manifest. An `Exception` means that nothing changed.

        A split that keeps its first file must keep all its rows, in order: open snapshots rely on that.
        """
        if read_manifest_bytes(self.directory) != self._base_content:
            raise CommitConflictError(self.directory)
        base_splits = self.base_manifest.splits if self.base_manifest else {}
        for name, split in manifest.splits.items():
            if split != base_splits.get(name):  # a damaged split does not prevent overwriting another
                for item in split.files.items:
                    verify_file_size(self.directory, item)
                create_lease_file(self.directory, split.files)
        manifest, pages = create_successor(
            self.base_manifest, manifest.splits, self.record.transaction_id, self._has_file, LocalReader(self.directory)
        )
        for name, page_content in pages.items():
            (self.directory / name).write_bytes(page_content)
            fsync_path(self.directory / name)
        content = manifest.serialize_to_bytes()
        try:
            self.record.swap_manifest(self._base_content, content)
            self.is_committed = True
        except BaseException as error:
            # The rename may have succeeded before an interrupt, or on a server whose reply was lost.
            self.is_committed = read_manifest_bytes(self.directory) == content
            if not (self.is_committed and isinstance(error, Exception)):
                raise
        with self.log_errors("sync the directory, so a power failure may undo the commit"):
            fsync_path(self.directory)
        with self.log_errors("save a backup of the manifest"):
            self.record.write_backup(content)
        return manifest

    @contextlib.contextmanager
    def log_errors(self, action: str) -> Iterator[None]:
        """Log an I/O error instead of raising it, because a caller that retried after a commit would duplicate rows."""
        try:
            yield
        except OSError as error:
            outcome = "committed" if self.is_committed else "not committed"
            _logger.warning(
                "The write to %s was %s, and feedline failed to %s: %s", self.directory, outcome, action, error
            )

    def delete_uncommitted_files(self) -> None:
        self.close_files()
        with self.log_errors("delete its temporary files"):
            self.record.delete_uncommitted_files()


def _is_store_or_hidden_file(name: str) -> bool:
    is_store_file = name == MANIFEST_NAME or name.endswith(UNCOMMITTED_SUFFIX) or DATA_FILE_PATTERN.fullmatch(name)
    return name[0] == "." or bool(is_store_file or PAGE_PATTERN.fullmatch(name))


def _check_destination(directory: Path) -> None:
    """Reject another program's directory before any file is created in it."""
    if (directory / MANIFEST_NAME).exists():
        Manifest.read_from(directory)
    elif is_store_directory(directory):
        read_verified_manifest(directory)
    elif directory.is_file() or (directory.exists() and not all(map(_is_store_or_hidden_file, os.listdir(directory)))):
        raise FileExistsError(f"{directory} exists and is neither a store nor an empty directory")


@contextlib.contextmanager
def _hold_write_lock(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. On exit, remove what this created unless the directory has become a store."""
    lock_path = directory / LOCK_FILE_NAME
    created_directories: set[Path] = set()
    for attempt_number in range(1, _MAX_LOCK_ATTEMPTS + 1):
        lock = filelock.FileLock(lock_path)
        try:  # a first writer that fails removes the lock file and the directory, even while others wait for them
            _check_destination(directory)
            created_directories.update(path for path in (directory, *directory.parents) if not path.exists())
            directory.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            lock_path.stat()  # the acquired file may have been unlinked
            break
        except FileNotFoundError:
            lock.release()
            if attempt_number == _MAX_LOCK_ATTEMPTS:
                raise
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # a concurrent writer may have created files
            if not (directory / MANIFEST_NAME).exists() and all(name[0] == "." for name in os.listdir(directory)):
                lock_path.unlink(missing_ok=True)
                for path in sorted(created_directories, reverse=True):
                    path.rmdir()
        with contextlib.suppress(OSError):  # the outcome of the transaction is already decided
            lock.release()


@contextlib.contextmanager
def open_transaction(directory: Path, always_scan: bool = False) -> Iterator[Transaction]:
    """Hold the store's write lock, blocking until it is free. On exit, delete the files that were not committed.

    With `always_scan`, even the manifest of a large store is checked against a listing of the directory.
    """
    transaction = None
    try:
        with _hold_write_lock(directory):
            transaction = Transaction(directory, always_scan)
            try:
                yield transaction
            finally:
                transaction.delete_uncommitted_files()
    except BaseException as error:
        if transaction is not None and transaction.is_committed:
            vars(error)["committed"] = True
            error.add_note(f"The write to {directory} was committed before this error; do not repeat it.")
        raise

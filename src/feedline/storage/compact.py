"""Reclaim space: merge a store's small files, delete its superseded files, or delete a whole store."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from feedline.storage.block_index import read_chunks
from feedline.storage.commit_record import find_records
from feedline.storage.durable_file import fsync_path
from feedline.storage.file_list import PAGE_PATTERN, DataFile, FileList, LocalReader, ReadBytes
from feedline.storage.integrity import prefix_errors, verify_file_size
from feedline.storage.layout import Chunk
from feedline.storage.leases import LEASE_SUFFIX, exclude_readers, get_lock_paths
from feedline.storage.manifest import BACKUP_NAME, Manifest, SplitEntry, get_origin, list_data_files
from feedline.storage.staged_split import StagedSplit
from feedline.storage.transaction import (
    LOCK_FILE_NAME,
    StagedFile,
    StagingArea,
    Transaction,
    is_small_file,
    open_transaction,
)


def compact_store(directory: Path) -> Manifest:
    """Merge small files, index old ones, delete the superseded files that no reader needs, and return the manifest."""
    with open_transaction(directory, always_scan=True) as transaction:
        manifest = transaction.base_manifest or Manifest.read_from(directory)  # raises if there is none
        splits = {name: _compact_local_split(transaction, name, split) for name, split in manifest.splits.items()}
        if splits != manifest.splits:
            manifest = transaction.commit_manifest(Manifest(splits))
        fsync_path(directory)  # a power failure must not restore a manifest that lists the deleted files
        _delete_files(directory / name for name in manifest.merged)  # their readers switch to the merged files
        for files in manifest.overwritten:
            lock_paths = get_lock_paths(directory, files)
            with exclude_readers(lock_paths) as is_locked:
                if is_locked is not False:
                    # The pages go last: ".arrow" sorts before ".page".
                    names = sorted(files.get_names(ignore_missing_pages=True), key=lambda name: Path(name).suffix)
                    _delete_files([*lock_paths[:1], *(directory / name for name in names)])
        _delete_superseded_pages(directory)
        return manifest


def _delete_superseded_pages(directory: Path) -> None:
    pages = list(filter(None, map(PAGE_PATTERN.fullmatch, os.listdir(directory))))
    uncommitted_ids = {record.transaction_id for record in find_records(directory, ())}
    # Read after the listings, so that it includes every commit whose record they lack.
    file_lists = Manifest.read_from(directory).get_files_by_origin().values()
    listed_names = {page.name for files in file_lists for page in files.pages}
    committed_names = {page[0] for page in pages if page["transaction"] not in uncommitted_ids}
    _delete_files(directory / name for name in committed_names - listed_names)


def _delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows cannot delete a mapped file
            path.unlink()


def _compact_local_split(transaction: Transaction, name: str, split: SplitEntry) -> SplitEntry:
    for file in split.files:  # if one is damaged, a superseded file may be the only copy of its rows
        verify_file_size(transaction.directory, file)
    with prefix_errors(transaction.directory):
        return compact_split(
            split,
            transaction,
            LocalReader(transaction.directory),
            lambda staged_file, file_index: transaction.finalize_file(staged_file, name, file_index),
        )


def compact_split(
    split: SplitEntry,
    staging_area: StagingArea,
    read_bytes: ReadBytes,
    finalize_file: Callable[[StagedFile, int], DataFile],
) -> SplitEntry:
    """Rewrite the files that have no block index, and each run of small files with the same compression."""
    new_files: list[DataFile] = []
    is_changed = False
    for (is_mergeable, compression), group in itertools.groupby(
        split.files, lambda file: (is_small_file(file) or not file.is_indexed, file.compression)
    ):
        files = list(group)
        if not is_mergeable or (len(files) == 1 and files[0].is_indexed) or not any(file.rows for file in files):
            new_files += files
            continue
        staged_split, is_changed = StagedSplit(staging_area, compression), True
        for file in files:
            for chunk in read_chunks(read_bytes, file, split.field):  # verified, or corrupt data would get a checksum
                staged_split.append_chunk(Chunk(split.field, chunk))
        for staged_file in staged_split.finish_files(split.field):
            file = finalize_file(staged_file, len(new_files))
            new_files.append(file if new_files else dataclasses.replace(file, origin=get_origin(split.files)))
    return dataclasses.replace(split, files=FileList(tuple(new_files))) if is_changed else split


def delete_store_if_unused(directory: Path) -> bool:
    """Delete `directory`, a store or an abandoned first write, unless it may have a reader or writer. Never blocks.

    Return whether it was deleted.
    """
    directory = directory.resolve()
    deleted_directory = directory.with_name(f".{directory.name}.{secrets.token_hex(4)}.deleted")
    try:
        names = os.listdir(directory)
        if not (BACKUP_NAME in names or list_data_files(directory) or find_records(directory, names)):
            return False
        with filelock.FileLock(directory / LOCK_FILE_NAME, timeout=0):
            if not all(record.is_abandoned() for record in find_records(directory, os.listdir(directory))):
                return False
            # The files that `get_lock_paths` can return, found without the manifest, which may be damaged.
            lock_paths = [*directory.glob(f".*{LEASE_SUFFIX}"), *directory.glob("*-00000-*.arrow")]
            with exclude_readers(lock_paths) as is_locked:
                if not is_locked:
                    return False
                directory.rename(deleted_directory)  # a crash must not leave part of a store under the old name
    except OSError:  # includes `filelock.Timeout`
        return False
    shutil.rmtree(deleted_directory, ignore_errors=True)
    return True

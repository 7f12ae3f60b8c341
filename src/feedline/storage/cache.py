"""Convert files that cannot be mapped into a store, once, in a cache directory."""

import contextlib
import dataclasses
import os
import shutil
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import xxhash

from feedline.storage.blocks import BlockInput, ReadOptions, RowBlock
from feedline.storage.cache_directory import create_cache_directory
from feedline.storage.commit_record import CommitConflictError
from feedline.storage.compact import delete_store_if_unused
from feedline.storage.errors import InputError
from feedline.storage.manifest import BACKUP_NAME, MANIFEST_NAME
from feedline.storage.readers.files import open_files
from feedline.storage.readers.split_names import names_split, select_split
from feedline.storage.remote.client import Location, RemotePath
from feedline.storage.remote.source_files import RemoteFile, get_version
from feedline.storage.splits import SplitSource, open_stored_splits
from feedline.storage.writer import DEFAULT_SPLIT, SplitExistsError, WriteOptions, write_input

# Increment this when a reader's result for the same files changes.
_CONVERSION_VERSION = 1
_SKIPPED_ROWS_NAME = ".skipped-rows"
# A file that is changed twice within one tick of its file system's clock keeps its timestamps.
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_FileState = tuple[str, int, int | str, int]


def open_converted_files(
    sources: Sequence[Location], split: str | None, options: WriteOptions, cache_dir: str | os.PathLike[str] | None
) -> tuple[dict[str, SplitSource], str | None]:
    """Return the splits, and the name of the one that `split` selects.

    The directory of a conversion is `<digest of the arguments>/<digest of the files' names, sizes and times>`.
    """
    source = open_files(sources, options.read_options.format)
    # Partition columns follow the paths as they are written.
    arguments = (
        [each.identity if isinstance(each, RemotePath) else os.path.abspath(each) for each in sources],
        source.metadata.get("partitions"),
        options.read_options.get_format_arguments(),
    )
    entry_name = _compute_key(arguments, options.declaration.field, options.on_error, _CONVERSION_VERSION)
    entry_directory = create_cache_directory(cache_dir) / entry_name
    entry_directory.mkdir(0o700, exist_ok=True)  # the copies must be as private as any source
    with filelock.FileLock(entry_directory / ".lock"):  # ranks that start together wait here for the first one
        file_states = _read_file_states(source)
        directory = entry_directory / _compute_key(file_states)
        try:
            splits = open_stored_splits(directory)
        except (FileNotFoundError, ValueError):  # absent, or partly deleted
            if (directory / MANIFEST_NAME).exists() or (directory / BACKUP_NAME).exists():
                shutil.rmtree(directory)
            for outdated_directory in filter(Path.is_dir, entry_directory.iterdir()):
                delete_store_if_unused(outdated_directory)
            # Where locks are local to each node, another node may finish the same conversion first.
            with contextlib.suppress(CommitConflictError, SplitExistsError):
                _convert_files(source, file_states, directory, options)
            splits = open_stored_splits(directory)
    if (directory / _SKIPPED_ROWS_NAME).exists():
        warnings.warn((directory / _SKIPPED_ROWS_NAME).read_text("utf-8"), stacklevel=3)
    if split is None:
        return dict(splits), None
    if not source.splits and all(names_split(path, split) for path in source.paths):
        return {split: splits[DEFAULT_SPLIT]}, split
    return dict(splits), select_split(list(splits), split)


def _compute_key(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def _read_file_states(source: BlockInput) -> list[_FileState]:
    return list(map(_read_file_state, source.paths))


def _read_file_state(path: Path | RemoteFile) -> _FileState:
    """Unlike the modification time, the change time cannot be set back, as `cp -p` and `rsync` do."""
    if isinstance(path, RemoteFile):  # its download fails unless it still has this version
        return str(path), *get_version(path.info), 0
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _convert_files(source: BlockInput, file_states: list[_FileState], directory: Path, options: WriteOptions) -> None:
    change_time_ns = max(state[-1] for state in file_states)
    tick_seconds = _FINE_TICK_SECONDS if change_time_ns % 10**9 else _COARSE_TICK_SECONDS
    time.sleep(min(max(change_time_ns / 1e9 + tick_seconds - time.time(), 0), tick_seconds))

    def read_unchanged_blocks(read_options: ReadOptions) -> Iterator[RowBlock]:
        yield from source.read_blocks(read_options)
        for before, after in zip(file_states, _read_file_states(source)):
            if before != after:
                raise InputError(f"{before[0]} changed while it was read; open it again")

    result = write_input(directory, dataclasses.replace(source, read_blocks=read_unchanged_blocks), options)
    if result.skipped_rows.count:
        (directory / _SKIPPED_ROWS_NAME).write_text(result.skipped_rows.format_summary(), "utf-8", "backslashreplace")

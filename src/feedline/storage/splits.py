"""Snapshots of the splits of a store, in a directory or in object storage."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from feedline.storage.block_index import verify_file
from feedline.storage.file_list import CorruptDataError, DataFile, FileList
from feedline.storage.integrity import read_verified_manifest, verify_checksum, verify_file_size
from feedline.storage.leases import acquire_lease
from feedline.storage.manifest import MANIFEST_NAME, Manifest, SplitEntry, get_origin
from feedline.storage.paging.base import BlockStorage, RowRange
from feedline.storage.paging.block_states import SharedStates
from feedline.storage.paging.cache import DEFAULT_CACHE, CacheOptions
from feedline.storage.paging.cached_files import CachedFiles
from feedline.storage.paging.indexed_files import IndexedFiles
from feedline.storage.paging.local_files import LocalFiles, MappedFiles, map_file, read_arrow_batches
from feedline.storage.remote.client import RemotePath
from feedline.storage.remote.commit_manifests import RemoteReader, read_remote_manifest
from feedline.storage.source import SplitSource
from feedline.storage.table import Table
from feedline.tree.dtype_names import Array
from feedline.tree.errors import StorageReadError

__all__ = ["SplitSource", "StoredSplit", "map_arrow_file", "open_stored_splits"]

_Result = TypeVar("_Result")

# A process may have about 65,000 mappings, and mapping a split takes time and memory for each of its blocks.
MAX_MAPPED_FILES, MAX_MAPPED_BYTES = 16384, 2 << 40


def map_arrow_file(path: Path) -> tuple[Any, list[Any]]:
    """Memory-map an Arrow file or stream, and return its schema and record batches. No file descriptor stays open."""
    return read_arrow_batches(map_file(path), path)


class StoredSplit(SplitSource):
    """A snapshot of one split. Its rows remain readable while it exists, whatever is committed or compacted later."""

    def __init__(
        self,
        directory: Path | RemotePath,
        name: str,
        entry: SplitEntry,
        cache: CacheOptions = DEFAULT_CACHE,
        states: SharedStates | None = None,
    ) -> None:
        self.directory, self.name, self.field, self.entry, self.cache = directory, name, entry.field, entry, cache
        self.row_count, self.is_remote, files = entry.row_count, isinstance(directory, RemotePath), entry.files
        fits_address_space = len(files) <= MAX_MAPPED_FILES and files.byte_count <= MAX_MAPPED_BYTES
        is_read_in_place = not self.is_remote and not files.is_compressed
        self.is_mapped = fits_address_space and is_read_in_place
        self._lease = acquire_lease(directory, files) if isinstance(directory, Path) else None
        self._states = states or (SharedStates.create_for_files(files) if is_read_in_place else SharedStates())
        self._latest_storage: IndexedFiles | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSplit, (self.directory, self.name, self.entry, self.cache, self._states)

    def get_fingerprint(self) -> str:
        return self.entry.fingerprint

    def _apply_to_files(self, operation: Callable[[FileList], _Result], files: FileList | None = None) -> _Result:
        """Call `operation` with this snapshot's files or, if they were merged, files that start with its rows."""
        files = self.entry.files if files is None else files
        while True:
            try:
                return operation(files)
            except FileNotFoundError:
                failed_files, files = files, self._find_latest_files()
                if files == failed_files:
                    raise

    def _find_latest_files(self) -> FileList:
        manifest = read_manifest(self.directory) if (self.directory / MANIFEST_NAME).exists() else Manifest({})
        entry = manifest.splits.get(self.name)
        if entry is not None and entry.fingerprint == self.entry.fingerprint:
            return entry.files
        origin = str(get_origin(self.entry.files))
        files = manifest.get_files_by_origin().get(origin, FileList())
        is_overwritten = entry is None or get_origin(entry.files) != origin
        is_deleted = is_overwritten and not all((self.directory / item.name).exists() for item in files.items)
        if is_deleted or files.row_count < self.row_count:
            raise FileNotFoundError(
                f"the split {self.name!r} of {self.directory} was replaced, and its files were deleted, after this "
                "snapshot was taken; open it again"
            )
        return files[: bisect.bisect_left(files.row_offsets.tolist(), self.row_count)]

    def _create_storage(self, files: FileList) -> IndexedFiles:
        if isinstance(self.directory, RemotePath) or files.is_compressed:
            return CachedFiles(self.directory, files, self.field, self.row_count, self.cache)
        states = self._states if files == self.entry.files else SharedStates()
        return (MappedFiles if self.is_mapped else LocalFiles)(
            self.directory, files, self.field, self.row_count, states
        )

    @functools.cached_property
    def _storage(self) -> IndexedFiles:
        """It defines the blocks for the life of this object, even if compaction later replaces its files."""
        with contextlib.nullcontext() if self.is_mapped else self._wrap_read_errors():
            return self._apply_to_files(self._create_storage)

    def _apply_to_storage(self, operation: Callable[[IndexedFiles], _Result]) -> _Result:
        def apply_operation(files: FileList) -> _Result:
            storage = self._latest_storage or self._storage
            if files is not storage.files:
                storage = self._latest_storage = self._create_storage(files)
            return operation(storage)

        with self._wrap_read_errors():
            return self._apply_to_files(apply_operation, (self._latest_storage or self._storage).files)

    @contextlib.contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except StorageReadError:
            raise
        except (OSError, ValueError, MemoryError) as error:
            raise StorageReadError(f"cannot read the split {self.name!r} of {self.directory}: {error}") from error

    @property
    def table(self) -> Table:
        storage = self._storage
        if isinstance(storage, MappedFiles):
            return storage.table
        if not self.is_mapped:
            return self._load_whole_table()
        # Compaction merged this snapshot's rows with later ones, and compressed them.
        tables = vars(self).get("_decoded_tables") or storage.load_ranges([(0, self.row_count)])
        return vars(self).setdefault("_decoded_tables", tables)[0]  # type: ignore[no-any-return]

    @property
    def table_row_count(self) -> int:
        return self.row_count

    def get_storages(self) -> list[BlockStorage]:
        return [self._storage]

    def load_ranges(self, ranges: Sequence[RowRange]) -> list[Table]:
        if self.is_mapped:
            return super().load_ranges(ranges)
        return self._apply_to_storage(lambda storage: storage.load_ranges(ranges))

    def read_stored_lengths(self, path: tuple[str, ...], rows: Array) -> Array | None:
        return self._apply_to_storage(lambda storage: storage.read_stored_lengths(path, rows))

    def verify_data(self) -> None:
        if isinstance(self.directory, Path):
            read_verified_manifest(self.directory)
        if errors := self.find_corrupt_files():
            raise errors[0]

    def _verify_file(self, file: DataFile) -> None:
        if isinstance(self.directory, Path):
            verify_checksum(self.directory, file)
            if not file.compression:  # validates its schema and row count
                MappedFiles(self.directory, FileList((file,)), self.field, file.rows, SharedStates())
            return
        if (size := (self.directory / file.name).stat().size) != file.bytes:
            raise ValueError(f"{self.directory / file.name} has {size} bytes, but the manifest records {file.bytes}")
        try:
            verify_file(RemoteReader(self.directory), file)
        except CorruptDataError as error:
            raise CorruptDataError(f"{self.directory}/{error}") from None

    def find_corrupt_files(self, report_progress: Callable[[int], None] = lambda byte_count: None) -> list[Exception]:
        """Return an error for each missing or corrupt file. `report_progress` receives the size of each file read."""
        errors: list[Exception] = []
        error_types = ValueError, FileNotFoundError if self.is_remote else OSError  # the network is not the file

        def verify_files(files: FileList) -> None:
            errors.clear()
            for file in files:
                try:
                    self._verify_file(file)
                except error_types as error:
                    errors.append(error)
                report_progress(file.bytes)
            for missing_file_error in errors:
                if isinstance(missing_file_error, FileNotFoundError):
                    raise missing_file_error

        try:
            self._apply_to_files(verify_files)
        except error_types as error:
            return errors if error in errors else [error]
        return errors


def read_manifest(directory: Path | RemotePath) -> Manifest:
    return Manifest.read_from(directory) if isinstance(directory, Path) else read_remote_manifest(directory)


def open_stored_splits(
    directory: Path | RemotePath, manifest: Manifest | None = None, cache: CacheOptions = DEFAULT_CACHE
) -> dict[str, StoredSplit]:
    """Return a snapshot of each split, after checking the sizes of the local files that its manifest names.

    A writer passes the `manifest` that it has committed, before it leaves the transaction; that call cannot fail.
    """
    if manifest is not None or isinstance(directory, RemotePath):
        entries = (manifest or read_manifest(directory)).splits
        return {name: StoredSplit(directory, name, entry, cache) for name, entry in entries.items()}
    manifest = Manifest.read_from(directory)
    while True:
        splits = open_stored_splits(directory, manifest, cache)  # acquires the leases before the files are checked
        try:
            for entry in manifest.splits.values():
                for item in entry.files.items:
                    verify_file_size(directory, item)
            return splits
        except FileNotFoundError:
            failed_manifest, manifest = manifest, Manifest.read_from(directory)
            if manifest == failed_manifest:  # otherwise a concurrent compaction deleted the file
                read_verified_manifest(directory)  # an outdated manifest gets a more specific error
                raise

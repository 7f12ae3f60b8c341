"""One interface to the transaction and the files of a write, for a directory and for object storage."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedline.storage.commit_record import CommitRecord
from feedline.storage.file_list import DataFile, format_file_name
from feedline.storage.manifest import Manifest, SplitEntry
from feedline.storage.remote.client import Location, RemotePath
from feedline.storage.remote.commit_transaction import RemoteTransaction, open_remote_transaction
from feedline.storage.remote.commit_uploads import Uploader
from feedline.storage.transaction import StagedFile, StagingArea, Transaction, open_transaction

AnyTransaction = Transaction | RemoteTransaction
# The new files of each split, with the paths at which they were staged.
NewFiles = dict[str, list[tuple[Path, DataFile]]]


class _LocalFiles(StagingArea):
    """The files of one rank, which are temporary files of rank 0's transaction until it moves them."""

    def __init__(self, record: CommitRecord, rank: int) -> None:
        if rank > 0 and not record.get_path("pending").exists():
            raise FileNotFoundError(
                f"rank {rank} does not see rank 0's {record.directory}; shard needs a shared directory"
            )
        super().__init__(lambda label: record.get_path(f"rank{rank}_{label}"))
        self._rank = rank

    def create_area(self, split: str) -> StagingArea:
        return self

    def finish_file(self, file: StagedFile) -> DataFile:
        return file.create_entry(format_file_name("", 0, "0" * 8))

    def release_files(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.close_files()
        for file in self._staged_files if self._rank > 0 else ():  # rank 0 may have cleaned up before they existed
            with contextlib.suppress(OSError):
                file.path.unlink()


RankFiles = _LocalFiles | Uploader


def open_any_transaction(directory: Location, world_size: int) -> contextlib.AbstractContextManager[AnyTransaction]:
    if isinstance(directory, RemotePath):
        return open_remote_transaction(directory, has_other_writers=world_size > 1)
    return open_transaction(directory)


def open_rank_files(directory: Location, record: Any, rank: int, world_size: int) -> RankFiles:
    if isinstance(directory, RemotePath):
        return Uploader(directory, record.transaction_id, rank, world_size)
    return _LocalFiles(record, rank)


def commit_files(
    transaction: AnyTransaction,
    new_files: NewFiles,
    unused_files: list[DataFile],
    first_indices: dict[str, int],
    update_splits: Callable[[Manifest | None, dict[str, list[DataFile]]], dict[str, SplitEntry]],
) -> Manifest:
    """Publish `update_splits(latest manifest, entries of new_files)`."""
    if isinstance(transaction, Transaction):
        files = {
            name: [transaction.add_file(*each, name, index) for index, each in enumerate(pairs, first_indices[name])]
            for name, pairs in new_files.items()
        }
        return transaction.commit_manifest(Manifest(update_splits(transaction.base_manifest, files)))
    files = {name: [file for _, file in pairs] for name, pairs in new_files.items()}
    transaction.directory.delete_objects(file.name for file in unused_files)
    first_name = next((file.name for each in files.values() for file in each), None)
    return transaction.commit_update(lambda manifest: update_splits(manifest, files), first_name)

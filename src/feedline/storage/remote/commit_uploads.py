"""Upload each data file while it is written, and delete the local copy, so that a write needs little disk."""

import contextlib
import itertools
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from feedline.storage.block_index import verify_file
from feedline.storage.file_list import DataFile, LocalReader, format_file_name
from feedline.storage.remote.client import RemotePath
from feedline.storage.remote.commit_transaction import log_cleanup_errors
from feedline.storage.schema import Field
from feedline.storage.scratch_directory import get_scratch_directory
from feedline.storage.transaction import StagedFile, StagingArea

_POLL_SECONDS = 0.02


class UploadedFile(StagedFile):
    def __init__(self, path: Path, field: Field, compression: str | None, location: RemotePath) -> None:
        super().__init__(path, field, compression)
        self.location, self.is_closed = location, False
        self._entry: DataFile | None = None
        self._is_complete, self.is_cancelled = threading.Event(), False
        self.upload: Future[None] = Future()
        threading.Thread(target=self._upload_file, name="feedline-upload", daemon=True).start()

    def _wait_for_bytes(self, byte_count: float) -> bool:
        """Wait until the first `byte_count` bytes are final. Return False if the file is complete instead."""
        while not self._is_complete.is_set() and self._writer.byte_count < byte_count:
            self._is_complete.wait(_POLL_SECONDS)
        if self.is_cancelled:
            raise InterruptedError(f"the upload of {self.location} was cancelled")
        return not self._is_complete.is_set()

    def _upload_file(self) -> None:
        try:
            self.location.upload_from(self.path, self._wait_for_bytes)
            self.path.unlink()
        except BaseException as error:
            self.upload.set_exception(error)
        else:
            self.upload.set_result(None)

    def append_blocks(self, chunks: Any) -> None:
        if self.upload.done():
            self.upload.result()
        super().append_blocks(chunks)

    def close_file(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            super().close_file()
            self._entry = self.create_entry(self.location.name)
            self._is_complete.set()

    def wait_for_upload(self) -> DataFile:
        self.close_file()
        self.upload.result()
        assert self._entry is not None
        return self._entry

    def read_batches(self) -> Iterator[Any]:
        entry = self.wait_for_upload()
        self.location.download_to(self.path, lambda: verify_file(LocalReader(self.path.parent), entry))
        return super().read_batches()

    def cancel_upload(self) -> None:
        self.is_cancelled = self.is_closed = True
        self._is_complete.set()
        with contextlib.suppress(Exception):  # the disk may be full
            super().close_file()

    def discard_file(self) -> None:
        self.cancel_upload()
        self.upload.exception()
        self.path.unlink(missing_ok=True)
        self.location.parent.delete_objects([self.location.name])


class Uploader:
    """A context manager for the files of one rank. Their numbers differ from those of every other rank."""

    def __init__(self, directory: RemotePath, transaction_id: str, rank: int = 0, world_size: int = 1) -> None:
        self._directory, self._transaction_id, self._rank = directory, transaction_id, rank
        self._file_numbers = itertools.count(rank, world_size)
        self._files: list[UploadedFile] = []
        self._unfinished_files: list[UploadedFile] = []
        self._scratch_directory = Path(tempfile.mkdtemp(dir=get_scratch_directory()))
        # Once the transaction may commit the files, only it may delete them.
        self._is_released = False

    def create_area(self, split: str) -> StagingArea:
        return _UploadArea(self, split)

    def start_file(self, split: str, field: Field, compression: str | None) -> UploadedFile:
        for file in [file for file in self._unfinished_files if file.is_closed][:-1]:  # bounds the local disk
            if not file.is_cancelled:
                file.upload.result()
            self._unfinished_files.remove(file)
        name = format_file_name(split, next(self._file_numbers), self._transaction_id)
        self._files.append(UploadedFile(self._scratch_directory / name, field, compression, self._directory / name))
        self._unfinished_files.append(self._files[-1])
        return self._files[-1]

    def finish_file(self, file: StagedFile) -> DataFile:
        assert isinstance(file, UploadedFile)
        return file.wait_for_upload()

    def release_files(self) -> None:
        self._is_released = True

    def __enter__(self) -> "Uploader":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            for file in self._unfinished_files:
                file.cancel_upload()
            for file in self._unfinished_files:  # or an object could appear after the cleanup
                file.upload.exception()
            if error_type is not None and self._rank > 0 and not self._is_released:
                with log_cleanup_errors(self._directory):
                    self._directory.delete_objects(file.location.name for file in self._files)
        finally:
            shutil.rmtree(self._scratch_directory, ignore_errors=True)


class _UploadArea(StagingArea):
    def __init__(self, uploader: Uploader, split: str) -> None:
        super().__init__(Path)
        self._uploader, self._split = uploader, split

    def stage_file(self, field: Field, compression: str | None = None) -> StagedFile:
        return self._uploader.start_file(self._split, field, compression)

"""Atomic changes to a store in object storage: a commit is a put of the manifest, conditional on its version."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Set

from feedline.storage.commit_record import CommitConflictError
from feedline.storage.manifest import MANIFEST_NAME, Manifest, SplitEntry
from feedline.storage.remote import commit_records
from feedline.storage.remote.client import ObjectInfo, RemotePath
from feedline.storage.remote.commit_manifests import RemoteReader, read_manifest_version
from feedline.storage.remote.commit_records import RemoteRecord, find_unowned_files, get_transaction_id, list_records
from feedline.storage.remote.errors import PreconditionError, RemoteError
from feedline.storage.successor import create_successor

_MAX_COMMIT_ATTEMPTS = 100
_logger = logging.getLogger(__name__)
# Takes the latest manifest, and returns the splits to publish.
SplitUpdate = Callable[[Manifest | None], dict[str, SplitEntry]]


class RemoteConflictError(CommitConflictError):
    def __init__(self, message: str) -> None:
        OSError.__init__(self, message)


def create_conflict_error(directory: object, change: str) -> RemoteConflictError:
    return RemoteConflictError(
        f"another process {change} in {directory} during this operation; nothing was committed, so run it again"
    )


class RemoteTransaction:
    def __init__(self, directory: RemotePath) -> None:
        directory.check_writable()
        self.directory, self.record = directory, RemoteRecord.create_new()
        self._version = read_manifest_version(directory)
        self.base_manifest, self.base_info = self._version
        if self.base_manifest is None:
            self._check_destination()
        self.is_committed = False
        # A put without a reply may still take effect, until the manifest changes.
        self._is_in_doubt = False

    def _check_destination(self) -> None:
        names = {info.key for info in self.directory.list_objects(recursive=False)}
        if MANIFEST_NAME in names:  # a concurrent first write
            return
        if any(name[0] != "." and get_transaction_id(name) is None for name in names):
            raise FileExistsError(f"{self.directory} exists and is neither a store nor an empty prefix")
        unowned_names = find_unowned_files(names, list_records(self.directory)) if names else []
        # Their writer may have aborted or committed since the listing.
        has_files = bool(unowned_names) and (self.directory / unowned_names[0]).exists()
        if has_files and not (self.directory / MANIFEST_NAME).exists():
            raise ValueError(
                f"{self.directory / MANIFEST_NAME} is missing, so data files such as {unowned_names[0]} are not "
                "listed; restore it, or delete those objects to discard their rows"
            )

    def create_record(self) -> None:
        """Also prove that the server enforces conditions. One that ignores them would silently lose commits."""
        path = self.directory / self.record.get_name("pending")
        path.write_bytes(b"\n")
        for condition in ("absent", ObjectInfo(path.key, 0, 0, f'"{"0" * 32}"', "1")):
            with contextlib.suppress(PreconditionError):
                path.write_bytes(b"\n", condition)
                raise RemoteError(
                    f"the server of {self.directory} ignores If-Match or If-None-Match on a put, so concurrent "
                    "commits could be lost; upgrade it, or write to a directory and copy that to the bucket"
                )

    def send_heartbeats(self, is_finished: threading.Event) -> None:
        while not is_finished.wait(commit_records.HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                (self.directory / self.record.get_name("heartbeat")).write_bytes(b"\n")

    def commit_update(
        self, update_splits: SplitUpdate, new_file_name: str | None, missing_names: Set[str] = frozenset()
    ) -> Manifest:
        """Publish `update_splits(latest manifest)`, and repeat that if another writer commits first.

        Args:
            update_splits: Must be idempotent if it adds no file.
            new_file_name: One of the files that it adds, by which a commit is recognized after a lost reply.
            missing_names: Superseded files that no longer exist, which the manifest can forget.
        """
        for attempt_index in range(_MAX_COMMIT_ATTEMPTS):
            base_manifest, base_info = self._version
            manifest, pages = create_successor(
                base_manifest,
                update_splits(base_manifest),
                secrets.token_hex(4),
                lambda name: name not in missing_names,
                RemoteReader(self.directory),
            )
            for name, content in pages.items():
                (self.directory / name).write_bytes(content)
            # After the manifest's read: a compaction that aborts the record then changes the manifest, and only
            # then deletes files. So either this check or the put fails.
            if not self.record.can_commit(self.directory):
                raise create_conflict_error(self.directory, "presumed this writer dead, and deleted its files")
            self._is_in_doubt = True
            try:
                (self.directory / MANIFEST_NAME).write_bytes(manifest.serialize_to_bytes(), base_info or "absent")
            except (PreconditionError, ConnectionError, TimeoutError) as error:
                time.sleep(secrets.randbelow(min(attempt_index * 20, 1000) + 1) / 1000)
                latest_manifest = self.reload_manifest()
                if self._version.info == base_info:
                    if not isinstance(error, PreconditionError):
                        raise
                    continue
                assert latest_manifest is not None
                is_published = latest_manifest == manifest or (
                    new_file_name is not None and new_file_name in latest_manifest.get_known_file_names(True)
                )
                self._is_in_doubt = False
                if not is_published:
                    continue
                manifest = latest_manifest
            self.is_committed, self._is_in_doubt = True, False
            return manifest
        raise create_conflict_error(self.directory, f"committed first {_MAX_COMMIT_ATTEMPTS} times")

    def reload_manifest(self) -> Manifest | None:
        self._version = read_manifest_version(self.directory)
        if self._version.manifest is None and self.base_manifest is not None:
            raise create_conflict_error(self.directory, "deleted the store")
        return self._version.manifest

    def abort_commit(self, error: BaseException, has_other_writers: bool) -> None:
        if self._is_in_doubt:
            error.add_note(f"The commit to {self.directory} got no reply; check the store before repeating the write.")
        else:
            names = (info.key for info in self.directory.list_objects(recursive=False))
            self.directory.delete_objects(
                name for name in names if get_transaction_id(name) == self.record.transaction_id
            )
        if self._is_in_doubt or has_other_writers:  # `compact` deletes what remains
            (self.directory / self.record.get_name("aborted")).write_bytes(b"\n")
        else:
            self.record.delete_objects(self.directory, is_aborted=False)


@contextlib.contextmanager
def log_cleanup_errors(directory: RemotePath) -> Iterator[None]:
    """A caller that retried after a commit would duplicate rows, and after a failure the first error matters."""
    try:
        yield
    except OSError as error:
        _logger.warning("feedline left temporary objects in %s, which compact deletes: %s", directory, error)


@contextlib.contextmanager
def open_remote_transaction(directory: RemotePath, has_other_writers: bool = False) -> Iterator[RemoteTransaction]:
    """On exit, delete the files that were not committed. `has_other_writers`: other ranks upload files for it too."""
    transaction, is_finished = RemoteTransaction(directory), threading.Event()
    try:
        transaction.create_record()
        threading.Thread(target=transaction.send_heartbeats, args=(is_finished,), daemon=True).start()
        yield transaction
    except BaseException as error:
        is_finished.set()
        with log_cleanup_errors(directory):
            if transaction.is_committed:
                vars(error)["committed"] = True
                error.add_note(f"The write to {directory} was committed before this error; do not repeat it.")
                (directory / transaction.record.get_name("aborted")).write_bytes(b"\n")
            else:
                transaction.abort_commit(error, has_other_writers)
        raise
    is_finished.set()
    with log_cleanup_errors(directory):
        transaction.record.delete_objects(directory, is_aborted=False)

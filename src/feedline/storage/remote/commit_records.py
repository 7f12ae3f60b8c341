"""The records of the transactions on a store in object storage, which tell a live writer's files from orphans.

They are named like local records, so a copy of the prefix is a valid local store.
"""

import dataclasses
import os
import re
import secrets
from collections.abc import Iterable
from typing import Self

from feedline.storage.commit_record import RECORD_DIRECTORY_NAME
from feedline.storage.file_list import DATA_FILE_PATTERN, PAGE_PATTERN
from feedline.storage.manifest import UNCOMMITTED_SUFFIX
from feedline.storage.process_identity import get_process_namespace, has_process_exited
from feedline.storage.remote.client import ObjectInfo, RemotePath

HEARTBEAT_SECONDS = 60
# A writer that is wrongly presumed dead fails to commit, and loses nothing that was committed.
ABANDONED_AFTER_SECONDS = 3600
_RECORD_PATTERN = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})-(\d{1,9})\.(pending|heartbeat|aborted)\.\w+")


@dataclasses.dataclass(frozen=True)
class RemoteRecord:
    """Its object "pending" precedes any data file, "heartbeat" shows activity, and "aborted" forbids a commit."""

    transaction_id: str
    host_id: str
    pid: int

    @classmethod
    def create_new(cls) -> Self:
        return cls(secrets.token_hex(4), get_process_namespace(), os.getpid())

    def get_name(self, label: str) -> str:
        return f"{RECORD_DIRECTORY_NAME}/{self.transaction_id}-{self.host_id}-{self.pid}.{label}{UNCOMMITTED_SUFFIX}"

    def can_commit(self, directory: RemotePath) -> bool:
        # The reverse of the order in which `delete_objects` removes them.
        return not (directory / self.get_name("aborted")).exists() and (directory / self.get_name("pending")).exists()

    def is_abandoned(self, objects: dict[str, ObjectInfo], server_time: float) -> bool:
        idle_seconds = server_time - max(info.modified_time for info in objects.values())
        is_finished = "aborted" in objects or "pending" not in objects
        return is_finished or idle_seconds > ABANDONED_AFTER_SECONDS or has_process_exited(self.host_id, self.pid)

    def delete_objects(self, directory: RemotePath, is_aborted: bool) -> None:
        directory.delete_objects(map(self.get_name, ["pending", "heartbeat"]))
        if is_aborted:
            directory.delete_objects([self.get_name("aborted")])


def list_records(directory: RemotePath) -> dict[RemoteRecord, dict[str, ObjectInfo]]:
    """Return the objects of each record, by label."""
    records: dict[RemoteRecord, dict[str, ObjectInfo]] = {}
    for info in (directory / RECORD_DIRECTORY_NAME).list_objects():
        if match := _RECORD_PATTERN.fullmatch(info.key):
            records.setdefault(RemoteRecord(match[1], match[2], int(match[3])), {})[match[4]] = info
    return records


def get_transaction_id(name: str) -> str | None:
    """Return None unless `name` is that of a data file or a page."""
    match = DATA_FILE_PATTERN.fullmatch(name) or PAGE_PATTERN.fullmatch(name)
    return match["transaction"] if match else None


def find_unowned_files(names: Iterable[str], records: Iterable[RemoteRecord]) -> list[str]:
    """Return the data files among `names` that none of `records` marks as uncommitted."""
    transaction_ids = {record.transaction_id for record in records}
    return sorted(
        name for name in filter(DATA_FILE_PATTERN.fullmatch, names) if get_transaction_id(name) not in transaction_ids
    )

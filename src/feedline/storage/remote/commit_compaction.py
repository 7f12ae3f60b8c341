"""Merge the small files of a store in object storage, and delete the objects that no reader or writer needs."""

import dataclasses
import json
from collections.abc import Iterable

from feedline.storage.compact import compact_split
from feedline.storage.file_list import PAGE_PATTERN, DataFile, FileList
from feedline.storage.manifest import Manifest, SplitEntry
from feedline.storage.remote.client import ObjectInfo, RemotePath
from feedline.storage.remote.commit_manifests import RemoteReader, read_remote_manifest
from feedline.storage.remote.commit_records import find_unowned_files, get_transaction_id, list_records
from feedline.storage.remote.commit_transaction import RemoteTransaction, create_conflict_error, open_remote_transaction
from feedline.storage.remote.commit_uploads import Uploader

# A reader may have no write access, so it cannot hold a lease. This is how long it can keep an outdated snapshot.
DEFAULT_RETENTION_HOURS = 7 * 24.0
# An object with this prefix lists files that were superseded no later than its modification time.
_RETIRED_PREFIX = ".retired-"


@dataclasses.dataclass(frozen=True)
class RemoteCompaction:
    manifest: Manifest
    # Superseded files that are within the retention period.
    retained_names: list[str]
    # Files of no known transaction. They may hold committed rows, so they are never deleted.
    unlisted_names: list[str]


def compact_remote_store(directory: RemotePath, retention_hours: float | None = None) -> RemoteCompaction:
    retention_hours = DEFAULT_RETENTION_HOURS if retention_hours is None else retention_hours
    if not retention_hours >= 0:
        raise ValueError(f"retention_hours must not be negative, found {retention_hours!r}")
    read_remote_manifest(directory)  # raises if there is none
    with open_remote_transaction(directory) as transaction:
        base_manifest, base_info = transaction.base_manifest, transaction.base_info
        assert base_manifest is not None and base_info is not None
        # The files are listed before the records, so a listed file of a live writer has a listed record.
        objects = {info.key: info for info in directory.list_objects(recursive=False)}
        _verify_sizes(directory, base_manifest, objects)
        records = list_records(directory)
        server_time = (directory / transaction.record.get_name("pending")).stat().modified_time
        abandoned_records = [record for record, each in records.items() if record.is_abandoned(each, server_time)]
        for record in abandoned_records:
            (directory / record.get_name("aborted")).write_bytes(b"\n")
        abandoned_ids = {record.transaction_id for record in abandoned_records}
        live_ids = {record.transaction_id for record in records} - abandoned_ids
        if abandoned_records:  # they may have uploaded more before they were aborted
            late_objects = directory.list_objects(recursive=False)
            objects |= {info.key: info for info in late_objects if get_transaction_id(info.key) in abandoned_ids}

        base_names = base_manifest.get_known_file_names()
        # A commit makes the pending puts of other writers fail, which may list those files or pages.
        needs_commit = bool(abandoned_records) or any(map(PAGE_PATTERN.fullmatch, objects.keys() - base_names))
        manifest = _merge_small_files(transaction, base_manifest, needs_commit)

        known_names = manifest.get_known_file_names()
        orphans = {name for name in objects.keys() - known_names if get_transaction_id(name) in abandoned_ids}
        superseded_names = {
            name
            for name in objects.keys() - manifest.get_file_names() - set(manifest.unlisted)
            # After a lost reply, a live writer recognizes its commit by its files.
            if (name in known_names or PAGE_PATTERN.fullmatch(name)) and get_transaction_id(name) not in live_ids
        }
        retired_lists = {name: _read_names(directory / name) for name in objects if name.startswith(_RETIRED_PREFIX)}
        expiry_time = server_time - retention_hours * 3600
        expired_lists = [name for name in retired_lists if objects[name].modified_time <= expiry_time]
        expired_names = superseded_names if retention_hours == 0 else set[str]()
        expired_names = expired_names.union(*map(retired_lists.__getitem__, expired_lists))
        if base_info.modified_time <= expiry_time:
            expired_names |= base_names - base_manifest.get_file_names()
        deleted_names = orphans | (expired_names & superseded_names)

        if new_names := superseded_names.difference(deleted_names, *retired_lists.values()):
            retired_list = directory / f"{_RETIRED_PREFIX}{transaction.record.transaction_id}.json"
            retired_list.write_bytes(json.dumps(sorted(new_names)).encode())
        page_names = set(filter(PAGE_PATTERN.fullmatch, deleted_names))
        for names in deleted_names - page_names, page_names, expired_lists:  # a page outlives the files that it lists
            directory.delete_objects(names)
        for record in abandoned_records:
            record.delete_objects(directory, is_aborted=True)
        if missing_names := (deleted_names | (base_names - objects.keys())) & _list_superseded_items(manifest):
            transaction.reload_manifest()
            manifest = transaction.commit_update(_get_splits, None, missing_names)
        unlisted_names = find_unowned_files(objects.keys() - known_names, records)
        unlisted_names += [name for name in manifest.unlisted if name in objects]
        return RemoteCompaction(manifest, sorted(superseded_names - deleted_names), unlisted_names)


def find_unlisted_objects(directory: RemotePath) -> list[str]:
    """Return the data files that are in no split, and neither superseded nor uncommitted. HTTP has no listing."""
    try:
        names = {info.key for info in directory.list_objects(recursive=False)} if directory.is_writable else set()
    except PermissionError:
        return []
    records = list_records(directory) if names else {}
    manifest = read_remote_manifest(directory)  # last, so that it has every commit whose record is gone
    return find_unowned_files(names - (manifest.get_known_file_names() - set(manifest.unlisted)), records)


def _read_names(path: RemotePath) -> Iterable[str]:
    try:
        names: list[str] = json.loads(path.read_bytes(json.loads))
    except FileNotFoundError:  # a concurrent compaction
        return []
    return names


def _get_splits(manifest: Manifest | None) -> dict[str, SplitEntry]:
    assert manifest is not None
    return manifest.splits


def _list_superseded_items(manifest: Manifest) -> set[str]:
    return {*manifest.merged, *(item.name for files in manifest.overwritten for item in files.items)}


def _verify_sizes(directory: RemotePath, manifest: Manifest, objects: dict[str, ObjectInfo]) -> None:
    """If a file is damaged, a superseded file may be the only copy of its rows."""
    for file in (file for split in manifest.splits.values() for file in split.files):
        if file.name not in objects:
            raise FileNotFoundError(f"{directory / file.name} is missing, but the store's manifest lists it")
        if (size := objects[file.name].size) != file.bytes:
            raise ValueError(f"{directory / file.name} is damaged: expected {file.bytes} bytes, found {size}")


def _merge_small_files(transaction: RemoteTransaction, base_manifest: Manifest, needs_commit: bool) -> Manifest:
    directory = transaction.directory
    new_files: dict[str, tuple[DataFile, ...]] = {}
    with Uploader(directory, transaction.record.transaction_id) as uploader:
        for name, split in base_manifest.splits.items():
            area = uploader.create_area(name)
            merged = compact_split(split, area, RemoteReader(directory), lambda file, _: uploader.finish_file(file))
            if merged != split:
                new_files[name] = tuple(merged.files)

    def replace_files(latest_manifest: Manifest | None) -> dict[str, SplitEntry]:
        splits = dict(_get_splits(latest_manifest))
        for name, files in new_files.items():
            old_files, latest_files = tuple(base_manifest.splits[name].files), tuple(splits[name].files)
            if latest_files[: len(old_files)] != old_files:  # appended files are kept
                raise create_conflict_error(directory, f"overwrote or compacted the split {name!r}")
            splits[name] = dataclasses.replace(splits[name], files=FileList(files + latest_files[len(old_files) :]))
        return splits

    if not (new_files or needs_commit):
        return transaction.reload_manifest() or base_manifest
    names = (file.name for files in new_files.values() for file in files)
    own_names = (name for name in names if get_transaction_id(name) == transaction.record.transaction_id)
    return transaction.commit_update(replace_files, next(own_names, None))

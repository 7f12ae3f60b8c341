"""Check a manifest against the files in its directory."""

import collections
import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from feedline.storage.block_index import verify_file
from feedline.storage.commit_record import find_records
from feedline.storage.file_list import (
    DATA_FILE_PATTERN,
    CorruptDataError,
    DataFile,
    FilePage,
    LocalReader,
    format_split_label,
)
from feedline.storage.manifest import (
    BACKUP_NAME,
    MANIFEST_NAME,
    Manifest,
    SplitEntry,
    extend_fingerprint,
    format_remedy,
    read_manifest_bytes,
)

_SCAN_COUNT = 3
# Version 1 left a file of at least this size in place, under its old index, when it merged the files before it.
_VERSION_1_LARGE_FILE_BYTES = 1 << 29
_MAX_FINGERPRINT_STEPS = 100_000


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def verify_file_size(directory: Path, file: DataFile | FilePage) -> None:
    path = directory / file.name
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, but the store's manifest lists it")
    if (actual_bytes := path.stat().st_size) != file.bytes:
        problem = "truncated" if actual_bytes < file.bytes else "too large"
        raise ValueError(f"{path} is {problem}: expected {file.bytes} bytes, found {actual_bytes}")


def verify_checksum(directory: Path, file: DataFile) -> None:
    verify_file_size(directory, file)
    with prefix_errors(directory):
        verify_file(LocalReader(directory), file)


@contextlib.contextmanager
def prefix_errors(directory: Path) -> Iterator[None]:
    """Turn the file name at the start of a `CorruptDataError` into a path."""
    try:
        yield
    except CorruptDataError as error:
        raise CorruptDataError(f"{directory}{os.sep}{error}") from None


def read_verified_manifest(directory: Path) -> Manifest | None:
    """Return the manifest, or None before the first commit. Raise `ValueError` if it omits a committed data file."""
    manifest, unknown_names = _scan_directory(directory)
    for _ in range(_SCAN_COUNT - 1):  # a listing is not atomic, so a concurrent writer can cause a false positive
        if unknown_names:
            manifest, latest_unknown_names = _scan_directory(directory)
            unknown_names &= latest_unknown_names
    if not unknown_names:
        return manifest
    names = sorted(unknown_names)
    if manifest is not None and manifest.generation == 0 and not (directory / BACKUP_NAME).exists():
        lost_names = [
            name
            for split, entry in manifest.splits.items()
            for name in _find_lost_files(directory, split, entry, names)
        ]
        if not lost_names:
            return Manifest(manifest.splits, unlisted=tuple(names))
        names = lost_names
    if manifest is not None and _equals_backup(directory):  # a lost page is then a more specific cause
        for entry in manifest.splits.values():
            for page in entry.files.pages:
                verify_file_size(directory, page)
    problem = "is missing" if manifest is None else "is outdated or has lost entries"
    formatted_names = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    raise ValueError(
        f"{directory / MANIFEST_NAME} {problem}, so these data files are not listed: {formatted_names}; "
        f"{format_remedy(directory)}, or move those files out of the directory to discard their rows"
    )


def _equals_backup(directory: Path) -> bool:
    return (directory / BACKUP_NAME).exists() and (directory / BACKUP_NAME).read_bytes() == read_manifest_bytes(
        directory
    )


def _scan_directory(directory: Path) -> tuple[Manifest | None, set[str]]:
    """Return the manifest, and the data files that neither it nor a commit record accounts for."""
    names = os.listdir(directory)
    uncommitted_ids = {record.transaction_id for record in find_records(directory, names)}
    # Read after the listings, so that it includes every commit whose record they lack.
    manifest = Manifest.read_from(directory) if (directory / MANIFEST_NAME).exists() else None
    known_names = manifest.get_known_file_names(ignore_missing_pages=True) if manifest else set()
    matches = map(DATA_FILE_PATTERN.fullmatch, set(names) - known_names)
    return manifest, {match[0] for match in matches if match and match["transaction"] not in uncommitted_ids}


def _get_file_index(name: str) -> int:
    return int(name.split("-")[1])


def _find_lost_files(directory: Path, split: str, entry: SplitEntry, unlisted_names: list[str]) -> list[str]:
    """Return the unlisted files of a version 1 store that demonstrably belong to `split`.

    Any other unlisted file may be the remainder of an overwrite or of a killed writer.
    """
    listed_checksums = [file.xxh3_128 for file in entry.files]
    if functools.reduce(extend_fingerprint, listed_checksums, "") == entry.fingerprint:
        return []
    listed_files = {_get_file_index(file.name): file for file in entry.files}
    candidates = collections.defaultdict(list)
    for name in unlisted_names:
        if name.startswith(format_split_label(split) + "-") and _get_file_index(name) not in listed_files:
            candidates[_get_file_index(name)].append(name)
    for index, file in enumerate(entry.files):
        if file.bytes >= _VERSION_1_LARGE_FILE_BYTES:
            break
        if index < _get_file_index(file.name) and index in candidates:
            return candidates[index]
    # The fingerprint of a split that was never compacted is a hash chain over its files; find those that complete it.
    chains: list[tuple[str, list[str]]] = [("", [])]
    step_count = 0
    for index in itertools.count():
        if index in listed_files:
            options = [(listed_files[index].xxh3_128, list[str]())]
        else:
            options = [(compute_checksum(directory / name), [name]) for name in candidates[index]]
        step_count += len(chains) * len(options)
        if not options or step_count > _MAX_FINGERPRINT_STEPS:
            break
        chains = [
            (extend_fingerprint(fingerprint, checksum), lost_names + added_names)
            for fingerprint, lost_names in chains
            for checksum, added_names in options
        ]
        if lost_names := dict(chains).get(entry.fingerprint, []):
            return lost_names
    return []

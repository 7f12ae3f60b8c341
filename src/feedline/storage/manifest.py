"""The manifest: the file that lists a store's data files. docs/formats.md specifies the format."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import xxhash

from feedline.storage.file_list import (
    DATA_FILE_PATTERN,
    DataFile,
    FileList,
    LocalReader,
    ReadBytes,
    serialize_item,
    validate_file_name,
)
from feedline.storage.schema import Field, deserialize_field, serialize_field
from feedline.tree.envelope import allocate_envelope, write_envelope_checksum

MANIFEST_NAME = "manifest.json"
BACKUP_NAME = ".manifest.backup"
FORMAT_VERSION = 3
_FORMAT_NAME = "feedline-store"
UNCOMMITTED_SUFFIX = ".uncommitted"

DataFiles = Sequence[DataFile]


def get_origin(files: Sequence[DataFile]) -> str | None:
    """Return an identifier that appends and compaction preserve, and an overwrite changes.

    Of two versions of a split with the same origin, the rows of the older are a prefix of the rows of the newer.
    """
    return (files[0].origin or files[0].name) if files else None


@dataclasses.dataclass(frozen=True)
class SplitEntry:
    field: Field
    # Changes when the samples change, but not on compaction. Stored under the key "content".
    fingerprint: str = ""
    files: FileList = dataclasses.field(default_factory=FileList)

    def __post_init__(self) -> None:
        if not isinstance(self.files, FileList):
            vars(self)["files"] = FileList(tuple(self.files))

    @property
    def row_count(self) -> int:
        return self.files.row_count

    def append_files(self, files: Iterable[DataFile], field: Field) -> "SplitEntry":
        new_files = tuple(files)
        fingerprint = functools.reduce(extend_fingerprint, (file.xxh3_128 for file in new_files), self.fingerprint)
        return SplitEntry(field, fingerprint, FileList(self.files.items + new_files, self.files.read_bytes))


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A writer provides `splits`; `create_successor` derives the other attributes."""

    splits: dict[str, SplitEntry]
    # Incremented by each commit. It is 0 in format version 1, which does not record superseded files.
    generation: int = 0
    # The files of each overwritten split, which a snapshot may still read.
    overwritten: tuple[FileList, ...] = ()
    # Files whose rows compaction has copied to other files.
    merged: tuple[str, ...] = ()
    # Files that a version 1 store contained but did not list. They may hold committed rows, so are never deleted.
    unlisted: tuple[str, ...] = ()

    def get_file_names(self) -> set[str]:
        """Return the names of the data files and pages of the current splits."""
        return {name for split in self.splits.values() for name in split.files.get_names()}

    def get_files_by_origin(self) -> dict[str, FileList]:
        """Return the files of every current or overwritten split."""
        groups = *self.overwritten, *(split.files for split in self.splits.values())
        return {origin: files for files in groups if (origin := get_origin(files))}

    def get_known_file_names(self, ignore_missing_pages: bool = False) -> set[str]:
        """Return the names of all files that the manifest accounts for. Any other page is superseded or uncommitted."""
        current_names = (split.files.get_names(ignore_missing_pages) for split in self.splits.values())
        overwritten_names = (files.get_names(ignore_missing_pages=True) for files in self.overwritten)
        return set(self.merged).union(self.unlisted, *current_names, *overwritten_names)

    @classmethod
    def read_from(cls, directory: Path) -> Self:
        content = read_manifest_bytes(directory)
        if content is None:
            raise ValueError(f"{directory} is not a store: it has no {MANIFEST_NAME}; {format_remedy(directory)}")
        return cls.parse(content, LocalReader(directory), directory)

    @classmethod
    def parse(cls, content: bytes, read_bytes: ReadBytes, location: object) -> Self:
        """`read_bytes` later reads the pages. `location`, the store's path or URL, is for error messages."""
        path = location / MANIFEST_NAME if isinstance(location, Path) else f"{location}/{MANIFEST_NAME}"
        try:
            data = json.loads(content)
            if data["format"] != _FORMAT_NAME:
                raise ValueError(f"expected format {_FORMAT_NAME!r}, found {data['format']!r}")
            manifest = cls._deserialize(data, read_bytes) if data["version"] <= FORMAT_VERSION else None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            reason = f"missing key {error}" if isinstance(error, KeyError) else error
            remedy = f"; {format_remedy(location)}" if isinstance(location, Path) and list_data_files(location) else ""
            raise ValueError(f"{path} is not a valid feedline manifest: {reason}{remedy}") from None
        if manifest is None:
            raise ValueError(
                f"{location} has format version {data['version']}, but this release supports up to version "
                f"{FORMAT_VERSION}; upgrade feedline to open it"
            )
        if "checksum" in data and data.pop("checksum") != _compute_json_checksum(data):
            raise ValueError(
                f"{path} is corrupt or was edited: its checksum does not match its content; "
                f'{format_remedy(location)}, or remove its "checksum" key to accept the edit'
            )
        return manifest

    @classmethod
    def _deserialize(cls, data: Any, read_bytes: ReadBytes) -> Self:
        splits = {
            str(split["name"]): SplitEntry(
                deserialize_field(split.get("schema") or data["schema"]),
                split["content"],
                FileList.deserialize(split["files"], read_bytes),
            )
            for split in data["splits"]
        }
        if not splits:
            raise ValueError("'splits' is empty")
        return cls(
            splits,
            int(data.get("generation", 0)),
            tuple(FileList.deserialize(entries, read_bytes) for entries in data.get("overwritten", ())),
            tuple(map(validate_file_name, data.get("merged", ()))),
            tuple(map(validate_file_name, data.get("unlisted", ()))),
        )

    def serialize_to_bytes(self) -> bytes:
        splits = [
            {
                "name": name,
                "schema": serialize_field(split.field),
                "content": split.fingerprint,
                "files": _serialize_files(split.files),
            }
            for name, split in self.splits.items()
        ]
        data = {
            "format": _FORMAT_NAME,
            "version": FORMAT_VERSION,
            "generation": self.generation,
            "splits": splits,
            "overwritten": list(map(_serialize_files, self.overwritten)),
            "merged": self.merged,
            "unlisted": self.unlisted,
        }
        return json.dumps({"checksum": _compute_json_checksum(data)} | data).encode() + b"\n"


def _serialize_files(files: FileList) -> list[dict[str, Any]]:
    return list(map(serialize_item, files.items))


def _compute_json_checksum(data: Any) -> str:
    """Hash a canonical form, so that a change of whitespace, key order or encoding is not reported as corruption."""
    return xxhash.xxh3_128_hexdigest(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())


def read_manifest_bytes(directory: Path) -> bytes | None:
    try:
        return (directory / MANIFEST_NAME).read_bytes()
    except FileNotFoundError:
        return None


def format_remedy(directory: object) -> str:
    if isinstance(directory, Path) and (directory / BACKUP_NAME).exists():
        return f"to restore the latest manifest, copy {directory / BACKUP_NAME} to {directory / MANIFEST_NAME}"
    return f"restore the latest {MANIFEST_NAME} from a backup"


def list_data_files(directory: Path) -> list[str]:
    return sorted(filter(DATA_FILE_PATTERN.fullmatch, os.listdir(directory)))


def is_store_directory(path: Path) -> bool:
    """Return whether `path` has a manifest, or has the data files of a store that lost its manifest."""
    return (path / MANIFEST_NAME).exists() or (path.is_dir() and bool(list_data_files(path)))


def extend_fingerprint(fingerprint: str, checksum: str) -> str:
    """Return a split's fingerprint after appending a file. It equals `compute_digest(fingerprint, checksum)`."""
    byte_array, _ = allocate_envelope(["tuple", [fingerprint, checksum]])
    write_envelope_checksum(byte_array)
    return xxhash.xxh3_128_hexdigest(byte_array.data)

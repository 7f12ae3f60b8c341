"""Expand a path or glob pattern to the files under it."""

import dataclasses
import enum
import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from feedline.storage.errors import InputError
from feedline.storage.readers.partitions import is_partition_name
from feedline.storage.remote.source_files import UrlPath

WILDCARD = re.compile(r"[*?[]")
_TABLE_FORMATS_BY_MARKER = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json*": "Iceberg"}


class SourceType(enum.Enum):
    FILE = enum.auto()
    DIRECTORY = enum.auto()
    GLOB = enum.auto()


@dataclasses.dataclass(frozen=True)
class Listing:
    source: Path
    source_type: SourceType
    # The directory itself, a file's parent, or the part of a pattern before its first wildcard.
    root: Path
    files: list[Path]

    def get_relative_parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) :]


def list_source(source: str | os.PathLike[str]) -> Listing:
    if not os.fspath(source):
        raise FileNotFoundError("the source path is an empty string")
    path = Path(source)
    if path.is_file():
        return Listing(path, SourceType.FILE, path.parent, [path])
    if path.is_dir():
        listing = Listing(path, SourceType.DIRECTORY, path, list(_walk_directory(path)))
    elif path.exists():
        raise InputError(f"{path} is not a regular file; save the stream to one first")
    elif WILDCARD.search(str(path)):
        listing = _expand_glob(path)
    else:
        raise FileNotFoundError(f"{path} does not exist")
    reject_table_directories(listing, lambda directory, marker: any(directory.glob(marker)))
    return listing


def get_natural_sort_key(path: Path) -> list[tuple[list[Any], str]]:
    """Return a key that sorts part-2 before part-10, in directory names too."""
    return [
        ([int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", name))], name)
        for name in path.parts
    ]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Recursively yield every non-hidden file. Symbolic links are followed, except those that form a cycle."""
    if (resolved_directory := directory.resolve()) not in ancestors:
        for entry in list(os.scandir(directory)):
            if not is_hidden(entry.name):
                path = directory / entry.name
                yield from _walk_directory(path, (*ancestors, resolved_directory)) if entry.is_dir() else [path]


def _expand_glob(pattern: Path) -> Listing:
    # An existing directory is literal, even if its name has brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    matches = set(map(Path, glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)))
    # `**` matches both a directory and its files, and follows symbolic links that form a cycle.
    top_paths = [root / match for match in matches if match.parent not in matches and "__MACOSX" not in match.parts]
    paths = [path for top in top_paths for path in (_walk_directory(top) if top.is_dir() else [top])]
    resolved_directories = {directory: directory.resolve() for directory in {path.parent for path in paths}}
    files: dict[tuple[Path, str], Path] = {}
    for path in sorted(paths, key=lambda path: (len(path.parts), path.parts)):
        files.setdefault((resolved_directories[path.parent], path.name), path)
    if not files:
        raise FileNotFoundError(f"{pattern} does not exist, and matches no files as a glob pattern")
    return Listing(pattern, SourceType.GLOB, root, list(files.values()))


def reject_table_directories(listing: Listing, has_marker: Callable[[Path, str], bool]) -> None:
    """Only a table's transaction log records which of its Parquet files and rows are current."""
    parents = {path.parent for path in listing.files if path.suffix.lower() == ".parquet"}
    if not parents:
        return
    directories = {
        listing.root.joinpath(*parts[:depth])
        for parts in map(listing.get_relative_parts, parents)
        for depth in range(len(parts) + 1)
    }
    # The source may be a partition or the data directory of a table.
    directory = listing.root if isinstance(listing.root, UrlPath) else Path(os.path.abspath(listing.root))
    while directory.name == "data" or is_partition_name(directory.name):
        directories.add(directory := directory.parent)
    for directory in sorted(directories):
        for marker, table_format in _TABLE_FORMATS_BY_MARKER.items():
            if has_marker(directory, marker):
                raise InputError(
                    f"{directory} is a table in {table_format} format, whose files may hold deleted and outdated "
                    "rows; read it with that format's library, and pass the Arrow table or stream to fl.write"
                )

"""Expand the URL of an object, a prefix or a glob pattern to the files under it."""

import contextlib
import dataclasses
import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from feedline.storage.errors import InputError
from feedline.storage.file_list import DATA_FILE_PATTERN
from feedline.storage.manifest import MANIFEST_NAME
from feedline.storage.readers.formats import get_suffix_format
from feedline.storage.readers.listing import WILDCARD, Listing, SourceType, is_hidden, reject_table_directories
from feedline.storage.remote.client import ObjectInfo, RemotePath
from feedline.storage.remote.commit_manifests import read_remote_manifest
from feedline.storage.remote.source_files import RemoteFile, UrlPath

_MANIFEST_MARKERS = b"feedline-store", b'"xxh3_128"'


def _to_path(location: RemotePath) -> Path:
    return cast(Path, UrlPath(location.url))


def has_data_suffix(location: RemotePath) -> bool:
    return get_suffix_format(Path(location.name)) is not None


def is_remote_store(location: RemotePath) -> bool:
    # Without permission to list, a missing key is denied, so the likelier key is requested first.
    with contextlib.suppress(FileNotFoundError):
        if not (has_data_suffix(location) and location.exists()):
            content = (location / MANIFEST_NAME).read_bytes()
            return any(marker in content for marker in _MANIFEST_MARKERS)  # other programs use this name too
    return False


def list_remote_source(location: RemotePath) -> Listing:
    source = _to_path(location)
    with contextlib.suppress(FileNotFoundError):
        # A hierarchical namespace reports a directory as an empty object.
        if location.key and ((info := location.stat()).size or has_data_suffix(location)):
            return Listing(source, SourceType.FILE, source.parent, [cast(Path, RemoteFile.from_object(location, info))])
    if not location.is_writable:
        raise FileNotFoundError(f"{location} does not exist, and neither does {location / MANIFEST_NAME}")
    root, patterns, objects = location, list[str](), _list_objects(location)
    if not objects:  # an existing prefix is literal, even if its name has brackets
        while WILDCARD.search(root.key):
            root, patterns = root.parent, [root.name, *patterns]
        objects = _list_objects(root) if patterns else []
    keys = {info.key for info in objects}
    if not patterns and any(map(DATA_FILE_PATTERN.fullmatch, keys)):  # they may be superseded or uncommitted
        read_remote_manifest(location)  # raises if it is missing or corrupt
        raise InputError(f"{location} is a store, so its files cannot be read as a source in another format")
    # Some tools create an empty object for each directory.
    directory_keys = {key.rpartition("/")[0] for key in keys}
    files = [
        cast(Path, RemoteFile.from_object(root / info.key, info))
        for info in objects
        if info.key not in directory_keys and _is_selected(info.key, patterns, keys)
    ]
    if not files:
        detail = ", and matches no objects" if patterns else f": it has no {MANIFEST_NAME}, and no other objects"
        raise FileNotFoundError(f"{location} does not exist{detail}")
    listing = Listing(source, SourceType.GLOB if patterns else SourceType.DIRECTORY, _to_path(root), files)

    def has_marker(directory: Path, marker: str) -> bool:
        key = "/".join(directory.parts[2:])
        name, _, pattern = marker.partition("/")
        marker_objects = (dataclasses.replace(root, key=key) / name).list_objects(recursive=False)
        return any(fnmatch.fnmatchcase(info.key, pattern or "*") for info in marker_objects)

    # Only the directories with a marker in the listing, and those above it, need a request.
    marked_directories = {
        listing.root.joinpath(*names[:depth])
        for names in (key.split("/") for key in directory_keys)
        for depth, name in enumerate(names)
        if name in ("_delta_log", ".hoodie", "metadata")
    }
    reject_table_directories(
        listing,
        lambda path, marker: (
            (path in marked_directories or path in listing.root.parents[:-2]) and has_marker(path, marker)
        ),
    )
    return listing


def _list_objects(prefix: RemotePath) -> list[ObjectInfo]:
    """Without TLS, a corrupt name could omit a file silently, so the listing is repeated until two agree."""
    listings = [prefix.list_objects()]

    def list_again() -> None:
        listings.append(prefix.list_objects())
        if listings[-1] not in listings[:-1]:
            raise ConnectionError(f"the listing of {prefix} differs each time; its objects may be changing")

    if prefix.config.is_plain_http:
        prefix.retry_request(list_again)
    return listings[-1]


def _is_selected(key: str, patterns: Sequence[str], keys: set[str]) -> bool:
    *directory_names, name = names = key.split("/")
    if directory_names and DATA_FILE_PATTERN.fullmatch(name):  # a nested store
        return False
    if name.startswith("cache-") and "/".join([*directory_names, "state.json"]) in keys:  # Hugging Face's `map`
        return False
    return not any(map(is_hidden, names)) and _match_names(names, patterns)


def _match_names(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """As in a local glob, a pattern that matches a directory selects the files under it."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _match_names(names, patterns[1:]) or _match_names(names[1:], patterns)
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _match_names(names[1:], patterns[1:])

"""Read the manifest of a store in object storage."""

import dataclasses
from typing import NamedTuple

from feedline.storage.file_list import LocalReader, ReadBytes
from feedline.storage.manifest import MANIFEST_NAME, Manifest
from feedline.storage.remote.client import Location, ObjectInfo, RemotePath


@dataclasses.dataclass(frozen=True)
class RemoteReader:
    """The `ReadBytes` function of a prefix."""

    directory: RemotePath

    def __call__(self, name: str, offset: int, byte_count: int) -> memoryview:
        return (self.directory / name).read_range(offset, offset + byte_count)


def create_byte_reader(directory: Location) -> ReadBytes:
    return RemoteReader(directory) if isinstance(directory, RemotePath) else LocalReader(directory)


class ManifestVersion(NamedTuple):
    """Both are None before the first commit."""

    manifest: Manifest | None
    info: ObjectInfo | None


def read_manifest_version(directory: RemotePath) -> ManifestVersion:
    path = directory / MANIFEST_NAME
    manifests: list[Manifest] = []

    def parse_manifest(content: bytes) -> None:
        manifests.append(Manifest.parse(content, RemoteReader(directory), directory))
        if b'"checksum"' not in content and path.read_bytes() != content:  # format version 1 has none
            raise ValueError(f"{path} differs between two downloads")

    try:
        _, info = path.read_versioned(parse_manifest)
    except FileNotFoundError:
        return ManifestVersion(None, None)
    return ManifestVersion(manifests[-1], info)


def read_remote_manifest(directory: RemotePath) -> Manifest:
    if (manifest := read_manifest_version(directory).manifest) is None:
        raise FileNotFoundError(f"cannot open a store at {directory}: it has no {MANIFEST_NAME}")
    return manifest

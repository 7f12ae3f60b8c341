"""Derive the next manifest of a store, independently of how it is committed."""

import dataclasses
import functools
from collections.abc import Callable

from feedline.storage.file_list import FileList, ReadBytes, format_file_name
from feedline.storage.manifest import Manifest, SplitEntry


def create_successor(
    base_manifest: Manifest | None,
    splits: dict[str, SplitEntry],
    transaction_id: str,
    file_exists: Callable[[str], bool],
    read_bytes: ReadBytes,
) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest with `splits`, and the new pages, which must be stored before it.

    The manifest records the files that it or an earlier commit superseded, for as long as `file_exists` for them.
    """
    base_manifest = base_manifest or Manifest({})
    files_by_origin = Manifest(splits).get_files_by_origin()
    overwritten, merged = [], set(base_manifest.merged)
    for origin, files in base_manifest.get_files_by_origin().items():
        if origin in files_by_origin:
            merged |= _find_removed_names(files, files_by_origin[origin])
        elif any(file_exists(item.name) for item in files.items):  # pages are deleted after their data files
            overwritten.append(files)
    pages: dict[str, bytes] = {}

    def create_page(split: str, file_index: int, content: bytes) -> str:
        name = format_file_name(split, file_index, transaction_id, ".page")
        while name in pages:  # different splits can have the same label
            name = "_" + name
        pages[name] = content
        return name

    paged_splits = {}
    for name, split in splits.items():
        files = FileList(split.files.items, read_bytes).move_to_pages(functools.partial(create_page, name))
        paged_splits[name] = dataclasses.replace(split, files=files)
    merged_names, unlisted_names = (
        tuple(filter(file_exists, sorted(each))) for each in (merged, base_manifest.unlisted)
    )
    return Manifest(paged_splits, base_manifest.generation + 1, tuple(overwritten), merged_names, unlisted_names), pages


def _find_removed_names(old_files: FileList, new_files: FileList) -> set[str]:
    if new_files.items[: len(old_files.items)] == old_files.items:  # an append reads no page
        return set()
    return {file.name for file in old_files} - new_files.get_names()

"""`feedline verify` and `feedline compact`."""

import contextlib
from collections.abc import Container
from pathlib import Path
from typing import Any

from feedline.cli.terminal import Printer, format_bytes, format_count, show_progress
from feedline.storage.compact import compact_store
from feedline.storage.file_list import DATA_FILE_PATTERN
from feedline.storage.in_place import open_path_splits
from feedline.storage.integrity import read_verified_manifest
from feedline.storage.manifest import Manifest, is_store_directory, list_data_files
from feedline.storage.remote.client import RemotePath, StorageOptions, parse_location
from feedline.storage.remote.commit_compaction import (
    DEFAULT_RETENTION_HOURS,
    compact_remote_store,
    find_unlisted_objects,
)
from feedline.storage.remote.commit_manifests import read_remote_manifest
from feedline.storage.splits import open_stored_splits


def run_verify(store: str, storage_options: StorageOptions) -> dict[str, Any]:
    """Verify one file at a time, to show progress and to report every corrupt file instead of only the first."""
    path = parse_location(store, storage_options)
    if isinstance(path, Path) and not is_store_directory(path):
        sources = open_path_splits(path)
        with show_progress("Verifying"):
            for source in sources.values():
                source.verify_data()
        return {"store": str(path), "ok": True, "checksums": False, "errors": []}
    if isinstance(path, Path):
        manifest = read_verified_manifest(path) or Manifest.read_from(path)  # raises if there is none
        unlisted_names = _find_unlisted_files(path, manifest)
    else:
        manifest = read_remote_manifest(path)
        unlisted_names = find_unlisted_objects(path)
    splits = open_stored_splits(path, manifest).values()
    files = [file for split in splits for file in split.entry.files]
    total_bytes = sum(file.bytes for file in files)
    with show_progress("Verifying", total_bytes) as progress:

        def report_progress(byte_count: int) -> None:
            progress.completed.value += byte_count

        errors = [str(error) for split in splits for error in split.find_corrupt_files(report_progress)]
    return {
        "store": str(path),
        "ok": not errors,
        "checksums": True,
        "files": len(files),
        "bytes": total_bytes,
        "unlisted": unlisted_names,
        "errors": errors,
    }


def _find_unlisted_files(directory: Path, manifest: Manifest) -> list[str]:
    return [name for name in manifest.unlisted if (directory / name).exists()]


def _print_unlisted_files(result: dict[str, Any], printer: Printer) -> None:
    for name in result.get("unlisted", ()):
        printer.print_line(f"{name} is in no split, but may hold committed rows; delete it if no rows are missing")


def print_verify_result(result: dict[str, Any], printer: Printer) -> None:
    if not result["checksums"]:
        status = "is valid Arrow data. It has no checksums, so modified values cannot be detected"
    elif result["ok"]:
        status = f"is intact: {_format_disk_usage(result)}"
    else:
        status = f"is corrupt: {len(result['errors'])} of {format_count(result['files'], 'file')}"
    printer.print_line(f"{result['store']} {status}")
    _print_unlisted_files(result, printer)


def run_compact(store: str, storage_options: StorageOptions, retention_hours: float | None) -> dict[str, Any]:
    if isinstance(path := parse_location(store, storage_options), RemotePath):
        return _run_remote_compact(path, DEFAULT_RETENTION_HOURS if retention_hours is None else retention_hours)
    if not is_store_directory(path):
        open_path_splits(path)  # raises a more specific error for most paths
        raise ValueError(f"only a feedline store can be compacted; build one from {path} first")
    usage_before = _get_disk_usage(path)
    with show_progress("Compacting"):
        manifest = compact_store(path.resolve())
    return {
        "store": str(path),
        "before": usage_before,
        "after": _get_disk_usage(path),
        "in_use": [file.name for files in manifest.overwritten for file in files if (path / file.name).exists()],
        "unlisted": _find_unlisted_files(path, manifest),
    }


def _run_remote_compact(path: RemotePath, retention_hours: float) -> dict[str, Any]:
    path.check_writable()
    usage_before = _get_bucket_usage(path, ())
    with show_progress("Compacting"):
        result = compact_remote_store(path, retention_hours)
    return {
        "store": str(path),
        "before": usage_before,
        "after": _get_bucket_usage(path, set(result.retained_names)),
        "in_use": [],
        "retained": result.retained_names,
        "retention_hours": retention_hours,
        "unlisted": result.unlisted_names,
    }


def _get_bucket_usage(directory: RemotePath, omitted_names: Container[str]) -> dict[str, int]:
    objects = directory.list_objects(recursive=False)
    sizes = [info.size for info in objects if DATA_FILE_PATTERN.fullmatch(info.key) and info.key not in omitted_names]
    return {"files": len(sizes), "bytes": sum(sizes)}


def _get_disk_usage(directory: Path) -> dict[str, int]:
    file_sizes = []
    for name in list_data_files(directory):
        with contextlib.suppress(FileNotFoundError):  # another process may be compacting
            file_sizes.append((directory / name).stat().st_size)
    return {"files": len(file_sizes), "bytes": sum(file_sizes)}


def _format_disk_usage(usage: dict[str, Any]) -> str:
    return f"{format_count(usage['files'], 'file')}, {format_bytes(usage['bytes'])}"


def print_compact_result(result: dict[str, Any], printer: Printer) -> None:
    before, after = _format_disk_usage(result["before"]), _format_disk_usage(result["after"])
    is_unchanged = result["before"] == result["after"]
    status = f"is already compact: {after}" if is_unchanged else f"was compacted from {before} to {after}"
    printer.print_line(f"{result['store']} {status}")
    if result["in_use"]:
        file_count = format_count(len(result["in_use"]), "overwritten file")
        printer.print_line(f"Kept {file_count} that a reader has open; compact again after it exits")
    if result.get("retained"):
        file_count, hours = format_count(len(result["retained"]), "superseded file"), result["retention_hours"]
        printer.print_line(f"Kept {file_count} for open readers; compact again in {hours:g} hours to delete them")
    _print_unlisted_files(result, printer)

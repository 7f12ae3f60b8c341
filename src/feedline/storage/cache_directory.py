"""The directory that holds converted files and cached blocks."""

import os
from pathlib import Path

from feedline.storage.remote.client import parse_location


def parse_cache_directory(cache_dir: str | os.PathLike[str]) -> Path:
    if not isinstance(directory := parse_location(cache_dir), Path):
        raise ValueError(f"cache_dir must be a local path, found {directory}")
    return directory.resolve()


def create_cache_directory(cache_dir: str | os.PathLike[str] | None) -> Path:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "feedline")
    directory = parse_cache_directory(cache_dir or os.environ.get("FEEDLINE_CACHE_DIR") or default_directory)
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        error.add_note("set cache_dir or FEEDLINE_CACHE_DIR to a writable directory")
        raise
    return directory

"""Open the paths whose data needs no conversion: stores, saved Hugging Face datasets and Arrow files."""

from pathlib import Path

from feedline.storage.errors import InputError
from feedline.storage.external import ExternalSource, load_arrow_files
from feedline.storage.hugging_face import is_saved_dataset, open_saved_splits
from feedline.storage.manifest import MANIFEST_NAME, is_store_directory, list_data_files
from feedline.storage.paging.cache import DEFAULT_CACHE, CacheOptions
from feedline.storage.readers.detection import is_possible_data_file
from feedline.storage.readers.formats import FileFormat, get_suffix_format
from feedline.storage.remote.client import RemotePath
from feedline.storage.splits import SplitSource, open_stored_splits


def is_dataset_directory(path: Path) -> bool:
    """Whether `path` is a saved Hugging Face dataset or a store, even a damaged one."""
    if (path / MANIFEST_NAME).is_file():  # other programs use this name too
        with (path / MANIFEST_NAME).open("rb") as file:
            if b"feedline-store" in file.read(1024):
                return True
    return path.is_dir() and (is_saved_dataset(path) or bool(list_data_files(path)))


def is_arrow_file(path: Path) -> bool:
    """Hugging Face's cache and other programs name Arrow files freely, so an unknown extension counts."""
    file_format = get_suffix_format(path)
    return path.is_file() and (file_format is FileFormat.ARROW or not (file_format or is_possible_data_file(path)))


def open_path_splits(path: Path | RemotePath, cache: CacheOptions = DEFAULT_CACHE) -> dict[str, SplitSource]:
    if isinstance(path, RemotePath):
        return dict(open_stored_splits(path, cache=cache))
    if not path.exists():
        raise FileNotFoundError(f"cannot open a store at {path}: the path does not exist")
    if is_arrow_file(path):
        return {"train": ExternalSource(load_arrow_files, [path.resolve()])}
    if path.is_file():
        file_format = get_suffix_format(path) or "data"
        raise InputError(f"{path} is a {file_format} file, not a store; create one with: feedline build {path} DEST")
    if is_saved_dataset(path):
        return open_saved_splits(path.resolve())
    if is_store_directory(path):
        return dict(open_stored_splits(path.resolve(), cache=cache))
    raise ValueError(f"{path} is not a store: it has no {MANIFEST_NAME}, and is not a saved Hugging Face dataset")

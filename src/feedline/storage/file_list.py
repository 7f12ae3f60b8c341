"""The data files of a split. A long list is stored in pages, so that the manifest stays small."""

import base64
import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
import xxhash

from feedline.tree.dtype_names import Array

# Matches no path separator, so a manifest cannot reference a file outside its directory.
_STEM_PATTERN = r"(?P<label>[A-Za-z0-9_]*)-(?P<index>\d{5,})-(?P<transaction>[0-9a-f]{8})"
DATA_FILE_PATTERN = re.compile(_STEM_PATTERN + r"\.arrow")
PAGE_PATTERN = re.compile(_STEM_PATTERN + r"\.page")
MAX_INLINE_FILES = 64
MAX_PAGE_FILES = 8192
_MAX_COPIED_BYTES = 64 << 20
_READ_ATTEMPTS = 4
_PAGE_THREAD_COUNT = 8

# Takes a file's name, an offset and a byte count, and returns a buffer.
ReadBytes = Callable[[str, int, int], Any]


class CorruptDataError(ValueError):
    """Stored bytes do not have the expected size or checksum. The message starts with the file's name."""


@dataclasses.dataclass(frozen=True)
class LocalReader:
    """The `ReadBytes` function of a directory."""

    directory: Path

    def __call__(self, name: str, offset: int, byte_count: int) -> Any:
        open_file = pa.OSFile if byte_count <= _MAX_COPIED_BYTES else pa.memory_map
        with open_file(str(self.directory / name)) as file:
            file.seek(min(offset, file.size()))
            return file.read_buffer(byte_count)


def read_verified_range(
    read_bytes: ReadBytes, name: str, offset: int, byte_count: int, checksum: str, description: str
) -> Any:
    for _ in range(_READ_ATTEMPTS):  # the corruption may have happened in transit
        data = read_bytes(name, offset, byte_count)
        if xxhash.xxh3_128_hexdigest(data) == checksum:
            return data
    raise CorruptDataError(f"{name} is corrupt: the checksum of {description} does not match")


def validate_file_name(name: str, pattern: re.Pattern[str] = DATA_FILE_PATTERN) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a data file inside the store's directory")
    return name


def format_split_label(split: str) -> str:
    """Return the start of the names of the files of `split`."""
    return re.sub("[^A-Za-z0-9]+", "_", split)[:40]


def format_file_name(split: str, file_index: int, transaction_id: str, suffix: str = ".arrow") -> str:
    return f"{format_split_label(split)}-{file_index:05}-{transaction_id}{suffix}"


def _validate_counts(name: str, **counts: object) -> None:
    for key, count in counts.items():
        if type(count) is not int or count < 0:
            raise ValueError(f"{name} has {key}={count!r}; expected an integer >= 0")


@dataclasses.dataclass(frozen=True)
class DataFile:
    """A data file's entry in the manifest or a page. The attribute names are its JSON keys."""

    name: str
    rows: int
    bytes: int
    # Omits the blocks of an indexed file. It covers their checksums instead, so no byte is hashed twice.
    xxh3_128: str
    # Set only if compaction replaced a split's first file with this one: the name of the original first file.
    origin: str | None = None
    # The offset, size and checksum of the block index. Files of versions 1 and 2 have none.
    index: tuple[int, int, str] | None = None
    # See `encode_block_rows`. Planning needs these counts for every file, so they are not in the block index.
    block_rows: str | None = None
    compression: str | None = None
    # Stored only for a compressed file.
    decoded_bytes: int = 0

    def __post_init__(self) -> None:
        validate_file_name(self.name)
        if self.origin is not None:
            validate_file_name(self.origin)
        if self.compression is None:
            vars(self)["decoded_bytes"] = self.bytes
        _validate_counts(self.name, rows=self.rows, bytes=self.bytes, decoded_bytes=self.decoded_bytes)
        if self.index is not None:
            offset, byte_count, checksum = self.index
            _validate_counts(self.name, index_offset=offset, index_bytes=byte_count)
            vars(self)["index"] = offset, byte_count, checksum

    @property
    def is_indexed(self) -> bool:
        return self.index is not None


@dataclasses.dataclass(frozen=True)
class FilePage:
    """A page's entry in the manifest. `bytes` and `xxh3_128` describe the page, and the rest its data files."""

    name: str
    rows: int
    bytes: int
    xxh3_128: str
    file_count: int
    data_bytes: int
    # Set if any of the files is compressed.
    compression: str | None = None

    def __post_init__(self) -> None:
        validate_file_name(self.name, PAGE_PATTERN)
        _validate_counts(
            self.name, rows=self.rows, bytes=self.bytes, file_count=self.file_count, data_bytes=self.data_bytes
        )


def serialize_item(item: DataFile | FilePage) -> dict[str, Any]:
    entry = {key: value for key, value in vars(item).items() if value is not None}
    if item.compression is None:
        entry.pop("decoded_bytes", None)
    return entry


def encode_block_rows(row_counts: Sequence[int]) -> str:
    return base64.b64encode(np.array(row_counts, "<u4").tobytes()).decode()


def decode_block_rows(block_rows: str | None, row_count: int) -> Array:
    """Return the row count of each block of a file. A file without an index is one block."""
    if block_rows is None:
        return np.full(min(row_count, 1), row_count, np.int64)
    return np.frombuffer(base64.b64decode(block_rows), "<u4")


class BlockLayout(NamedTuple):
    # The first row of each block, followed by the row count.
    row_offsets: Array
    # The first block of each file, followed by the block count.
    file_offsets: Array
    file_decoded_bytes: Array

    def locate_block(self, block_index: int) -> tuple[int, int]:
        """Return the index of the block's file, and its index within that file."""
        file_index = int(np.searchsorted(self.file_offsets, block_index, "right")) - 1
        return file_index, int(block_index - self.file_offsets[file_index])

    def estimate_bytes(self) -> Array:
        """Return the decoded size of each block, as the mean over its file."""
        block_counts = np.diff(self.file_offsets)
        return np.repeat(self.file_decoded_bytes // np.maximum(block_counts, 1), block_counts)


def _compute_offsets(counts: Sequence[int]) -> Array:
    return np.array([0, *counts], np.int64).cumsum()


@dataclasses.dataclass(frozen=True)
class FileList(Sequence[DataFile]):
    """Reads its pages on first use. The length, the first file and the totals need no I/O."""

    # The entries in the manifest: the first file, the pages, and the files that are not yet in a page.
    items: tuple[DataFile | FilePage, ...] = ()
    read_bytes: ReadBytes | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def deserialize(cls, entries: Any, read_bytes: ReadBytes) -> "FileList":
        items = tuple(FilePage(**entry) if "file_count" in entry else DataFile(**entry) for entry in entries)
        if items and isinstance(items[0], FilePage):
            raise ValueError(f"the page {items[0].name} is the first entry of 'files'; expected a data file")
        return cls(items, read_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileList, (self.items, self.read_bytes)

    @functools.cached_property
    def pages(self) -> tuple[FilePage, ...]:
        return tuple(item for item in self.items if isinstance(item, FilePage))

    @property
    def row_count(self) -> int:
        return sum(item.rows for item in self.items)

    @property
    def byte_count(self) -> int:
        return sum(item.data_bytes if isinstance(item, FilePage) else item.bytes for item in self.items)

    @property
    def is_compressed(self) -> bool:
        return any(item.compression for item in self.items)

    def __len__(self) -> int:
        return len(self.items) + sum(page.file_count - 1 for page in self.pages)

    @overload
    def __getitem__(self, index: int) -> DataFile: ...

    @overload
    def __getitem__(self, index: slice) -> "FileList": ...

    def __getitem__(self, index: int | slice) -> "DataFile | FileList":
        if isinstance(index, slice):
            return FileList(tuple(self[each] for each in range(len(self))[index]), self.read_bytes)
        if (index == 0 or not self.pages) and isinstance(item := self.items[index], DataFile):
            return item
        return DataFile(**self._entries[index])

    def __iter__(self) -> Iterator[DataFile]:
        return map(self.__getitem__, range(len(self)))

    def _read_entries(self, item: DataFile | FilePage) -> list[dict[str, Any]]:
        if isinstance(item, DataFile):
            return [serialize_item(item)]
        assert self.read_bytes is not None
        data = read_verified_range(
            self.read_bytes, item.name, 0, item.bytes, item.xxh3_128, "this page of the manifest"
        )
        entries: list[dict[str, Any]] = json.loads(pa.input_stream(pa.py_buffer(data), "zstd").read())
        if (len(entries), sum(entry["rows"] for entry in entries)) != (item.file_count, item.rows):
            raise CorruptDataError(f"{item.name} does not match the file count and row count in the manifest")
        return entries

    @functools.cached_property
    def _entries(self) -> list[dict[str, Any]]:
        """The JSON entry of each file. Creating a `DataFile` for each would take longer than reading the pages."""
        with ThreadPoolExecutor(_PAGE_THREAD_COUNT) as executor:
            page_entries = dict(zip(self.pages, executor.map(self._read_entries, self.pages)))
        groups = (page_entries[item] if isinstance(item, FilePage) else self._read_entries(item) for item in self.items)
        return list(itertools.chain.from_iterable(groups))

    def get_names(self, ignore_missing_pages: bool = False) -> set[str]:
        """Return the names of the data files and the pages."""
        names = {item.name for item in self.items}
        if not ignore_missing_pages:
            return names.union(validate_file_name(entry["name"]) for entry in self._entries)
        for page in self.pages:
            with contextlib.suppress(FileNotFoundError):
                names.update(validate_file_name(entry["name"]) for entry in self._read_entries(page))
        return names

    @functools.cached_property
    def row_offsets(self) -> Array:
        """The first row of each file, followed by the row count."""
        return _compute_offsets([entry["rows"] for entry in self._entries])

    @functools.cached_property
    def blocks(self) -> BlockLayout:
        row_counts = [decode_block_rows(entry.get("block_rows"), entry["rows"]) for entry in self._entries]
        row_offsets = np.concatenate([np.zeros(1, np.int64), *row_counts])
        np.cumsum(row_offsets, out=row_offsets)
        file_offsets = _compute_offsets(list(map(len, row_counts)))
        if len(mismatches := np.flatnonzero(row_offsets[file_offsets] != self.row_offsets)):
            raise CorruptDataError(f"{self[mismatches[0] - 1].name} has block_rows that do not add up to its rows")
        decoded_bytes = [entry.get("decoded_bytes", entry["bytes"]) for entry in self._entries]
        return BlockLayout(row_offsets, file_offsets, np.array(decoded_bytes, np.int64))

    def move_to_pages(self, create_page: Callable[[int, bytes], str]) -> "FileList":
        """Return the same files, with few inline. `create_page` takes a file index and content, and returns a name.

        A new page absorbs the preceding pages of similar size. So the page count is logarithmic up to `MAX_PAGE_FILES`,
        and the work for each file is bounded.
        """
        items = list(self.items[: 1 + len(self.pages)])
        if len(self.items) - len(items) < MAX_INLINE_FILES:
            return self
        entries = [entry for item in self.items[len(items) :] for entry in self._read_entries(item)]
        while isinstance(page := items[-1], FilePage):
            if page.file_count >= 2 * len(entries) or page.file_count + len(entries) > MAX_PAGE_FILES:
                break
            entries[:0] = self._read_entries(items.pop())
        for start in range(0, len(entries), MAX_PAGE_FILES):
            group = entries[start : start + MAX_PAGE_FILES]
            content = pa.compress(json.dumps(group, separators=(",", ":")).encode(), "zstd", asbytes=True)
            name = create_page(len(self) - len(entries) + start, content)
            row_count, data_bytes = (sum(entry[key] for entry in group) for key in ("rows", "bytes"))
            compression = next(filter(None, (entry.get("compression") for entry in group)), None)
            checksum = xxhash.xxh3_128_hexdigest(content)
            items.append(FilePage(name, row_count, len(content), checksum, len(group), data_bytes, compression))
        return FileList(tuple(items), self.read_bytes)

"""The interface between the readers and the writer: options go in, and blocks of rows come out."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from feedline.storage.errors import InputError
from feedline.tree.errors import KeyPath, format_path

# The approximate decoded size of a block. A write holds a few blocks at a time.
BLOCK_BYTES = 16 << 20
# The key, in an Arrow field's metadata, of a JSON list of the names behind its integer labels.
CLASS_NAMES_KEY = b"feedline.class_names"
_DEFAULT_QUALITY = 90


def raise_error(error: Exception) -> None:
    raise error


@dataclasses.dataclass(frozen=True)
class FormatOptions:
    """How to parse files: the keyword arguments that `open` and `write` share. None means detected or default."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    column_names: Sequence[str] | None = None
    json_key: str | None = None

    def get_format_arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(FormatOptions)}


class FormatArguments(TypedDict, total=False):
    """`FormatOptions` as keyword arguments."""

    format: str | None
    encoding: str | None
    delimiter: str | None
    decimal: str | None
    skip_rows: int | None
    column_names: Sequence[str] | None
    json_key: str | None


@dataclasses.dataclass(frozen=True)
class ResizeOptions:
    short_side: int
    quality: int
    # If there are none, the only field that holds images is resized.
    image_paths: Sequence[KeyPath] = ()
    mask_paths: Sequence[KeyPath] = ()


def create_resize_options(
    resize: int | None, quality: int | None, image_paths: Sequence[KeyPath], mask_paths: Sequence[KeyPath]
) -> ResizeOptions | None:
    if resize is None:
        for name, value in ("quality", quality), ("image_fields", image_paths), ("mask_fields", mask_paths):
            if value is not None and value != []:
                raise ValueError(f"{name} applies only to images that are resized; also pass resize")
        return None
    quality = _DEFAULT_QUALITY if quality is None else quality
    if isinstance(resize, bool) or not isinstance(resize, numbers.Integral) or resize < 1:
        raise ValueError(f"resize must be a positive integer, the length of an image's short side; found {resize!r}")
    if isinstance(quality, bool) or not isinstance(quality, numbers.Integral) or not 1 <= quality <= 100:
        raise ValueError(f"quality must be an integer from 1 to 100, found {quality!r}")
    for path in set(image_paths) & set(mask_paths):
        raise ValueError(f"{format_path('sample', path)} is in both image_fields and mask_fields; remove it from one")
    return ResizeOptions(int(resize), int(quality), image_paths, mask_paths)


@dataclasses.dataclass(frozen=True)
class ReadOptions(FormatOptions):
    # Arrow types that `schema` declares, or that the destination already has. Only readers of text need them.
    column_types: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The names in `column_types` that `schema` does not declare. Their values must convert without loss.
    stored_columns: frozenset[str] = frozenset()
    # The destination's image classes, in label order.
    class_names: Sequence[str] = ()
    worker_count: int = 0
    # The writer resizes and validates the images. A reader may only omit work that this would repeat.
    resize: ResizeOptions | None = None
    # Receives the error of one invalid row. If it returns, the reader omits that row and continues.
    report_error: Callable[[InputError], None] = raise_error


@dataclasses.dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of one file or object."""

    # An Arrow record batch, a `Chunk` or, for values that Arrow cannot represent or would change, a list of dicts.
    rows: Any
    # Maps an index in `rows` to its location, such as "a.csv, line 7". It is called only for errors, so it may be slow.
    format_location: Callable[[int], str]
    path: Path | None = None
    # None if the source does not have several splits.
    split: str | None = None
    # Whether `rows` came from the user's Python samples, which must agree in keys and dtypes, and are already copied.
    has_snapshots: bool = False

    def select_range(self, rows: Any, start: int) -> "RowBlock":
        """Return a block of `rows`, which stand for this block's rows from the index `start`."""
        format_location = self.format_location  # the closure must not keep this block's rows in memory
        return dataclasses.replace(self, rows=rows, format_location=lambda row: format_location(start + row))


def create_index_formatter(first_index: int) -> Callable[[int], str]:
    return lambda row: f"sample {first_index + row}"


class ColumnTypesChanged(Exception):
    """Raised by a reader whose earlier blocks have wrong types. The writer discards them, and reads again from the
    start with these `column_types` added to the options."""

    def __init__(self, column_types: Mapping[str, Any]) -> None:
        super().__init__(column_types)
        self.column_types = column_types


@dataclasses.dataclass(frozen=True)
class BlockInput:
    """A source that is read in blocks."""

    read_blocks: Callable[[ReadOptions], Iterator[RowBlock]]
    # The data files, in reading order.
    paths: Sequence[Path] = ()
    # The names of the splits, if there are several. The blocks of a split are consecutive.
    splits: Sequence[str] = ()
    # None if it is unknown until the rows are read.
    row_count: int | None = None
    # The units and class names that a Python dataset's integers had, before code that may have changed them.
    encodings: Sequence[tuple[KeyPath, str | tuple[str, ...]]] = dataclasses.field(default=(), kw_only=True)
    # JSON-serializable details for `feedline build` to report, such as the format.
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Takes an index and a count, and returns that contiguous part of the source. None if it cannot be divided.
    select_part: "Callable[[int, int], BlockInput] | None" = None
    # The map-style dataset of each split, by which ranks recognize that they have the same source.
    datasets: Sequence[Any] = ()

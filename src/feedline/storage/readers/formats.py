"""The file formats: their extensions, options and readers. `--help` imports this, so readers are imported on use."""

import dataclasses
import enum
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from feedline.images.formats import IMAGE_SUFFIXES_BY_CODEC
from feedline.storage.blocks import FormatOptions, ReadOptions, RowBlock
from feedline.storage.errors import InputError

FileReader = Callable[[Sequence[Path], ReadOptions], Iterator[RowBlock]]


class FileFormat(enum.StrEnum):
    PARQUET = "parquet"
    ARROW = "arrow"
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"
    JSON = "json"
    TEXT = "text"
    NPY = "npy"
    NPZ = "npz"
    WEBDATASET = "webdataset"
    IMAGES = "images"


@dataclasses.dataclass(frozen=True)
class _FormatSpec:
    # "module:function" in this package. Images have none, because their labels depend on the directory layout.
    reader: str | None
    suffixes: str
    option_names: tuple[str, ...] = ()
    is_compressible: bool = False


# The keys are Pillow's format names.
_CSV_OPTIONS = "encoding", "delimiter", "decimal", "skip_rows", "column_names"
_JSON_OPTIONS = "encoding", "json_key"
_SPECS = {
    FileFormat.PARQUET: _FormatSpec("parquet:read_parquet", ".parquet .pq"),
    FileFormat.ARROW: _FormatSpec("arrow_ipc:read_arrow", ".arrow .arrows .feather .ipc"),
    FileFormat.CSV: _FormatSpec("delimited:read_csv", ".csv", _CSV_OPTIONS, True),
    FileFormat.TSV: _FormatSpec("delimited:read_csv", ".tsv", _CSV_OPTIONS, True),
    FileFormat.JSONL: _FormatSpec("json_files:read_json", ".jsonl .ndjson .jsonlines", _JSON_OPTIONS, True),
    FileFormat.JSON: _FormatSpec("json_files:read_json", ".json", _JSON_OPTIONS, True),
    FileFormat.TEXT: _FormatSpec("text_lines:read_text_lines", ".txt .text", ("encoding", "skip_rows"), True),
    FileFormat.NPY: _FormatSpec("numpy_files:read_npy", ".npy"),
    FileFormat.NPZ: _FormatSpec("numpy_files:read_npz", ".npz"),
    FileFormat.WEBDATASET: _FormatSpec("webdataset:read_webdataset", ".tar .tgz", ("encoding",), True),
    FileFormat.IMAGES: _FormatSpec(None, " ".join(IMAGE_SUFFIXES_BY_CODEC.values())),
}
JSON_FORMATS = FileFormat.JSONL, FileFormat.JSON
SUPPORTED_SOURCES = (
    "Parquet, Arrow, CSV, TSV, JSON, JSON Lines, text, .npy, .npz or WebDataset files, "
    "or a directory of images by class"
)
FORMAT_OPTION_HINT = "--format (format= in Python)"


def parse_format(name: str) -> FileFormat:
    try:
        return FileFormat(name.lower())
    except ValueError:
        raise InputError(f"format={name!r} is not supported; expected one of {', '.join(FileFormat)}") from None


@functools.cache
def _get_formats_by_suffix() -> dict[str, FileFormat]:
    from feedline.storage.readers.streams import CODECS_BY_SUFFIX

    return {
        suffix + compression_suffix: file_format
        for file_format, spec in _SPECS.items()
        for suffix in spec.suffixes.split()
        for compression_suffix in ("", *(CODECS_BY_SUFFIX if spec.is_compressible else ()))
    }


def get_suffix_format(path: Path) -> FileFormat | None:
    """Return the format that the extension of `path` indicates, in any letter case."""
    formats, parts = _get_formats_by_suffix(), path.name.lower().split(".")[1:]
    return formats.get("." + ".".join(parts[-2:])) or formats.get("." + "".join(parts[-1:]))


def validate_options(file_format: FileFormat, options: FormatOptions) -> None:
    for field in dataclasses.fields(FormatOptions):
        value = getattr(options, field.name)
        if value is not None and field.name not in ("format", *_SPECS[file_format].option_names):
            applicable_formats = ", ".join(name for name, spec in _SPECS.items() if field.name in spec.option_names)
            raise InputError(
                f"{field.name}={value!r} does not apply to the {file_format} format, only to {applicable_formats}"
            )


def import_reader(file_format: FileFormat) -> FileReader:
    reader: FileReader = pkgutil.resolve_name(f"{__package__}.{_SPECS[file_format].reader}")
    return reader

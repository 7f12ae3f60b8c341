"""Read `.npy` and `.npz` files in blocks of rows. Only headers and raw bytes are read, so nothing is unpickled."""

import ast
import contextlib
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from feedline.storage import blocks
from feedline.storage.blocks import ReadOptions, RowBlock
from feedline.storage.errors import InputError, wrap_input_errors
from feedline.storage.readers.columnar import create_block
from feedline.storage.readers.numpy_rows import convert_columns, get_max_block_rows
from feedline.storage.remote.source_files import open_for_metadata

# The field name for the rows of an `.npy` file, whose array is unnamed.
NPY_FIELD_NAME = "data"
# NumPy's default of 10,000 bytes is too low for a structured array with hundreds of fields.
_MAX_HEADER_BYTES = 1 << 20


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file, _MAX_HEADER_BYTES)
    if version not in ((2, 0), (3, 0)):
        raise ValueError(f"version {version} of the .npy format is not supported")
    # NumPy has no public reader for version 3, which differs from version 2 only in the header's encoding.
    header_bytes = int.from_bytes(file.read(4), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError(f"the header has {header_bytes} bytes; the limit is {_MAX_HEADER_BYTES}")
    header = ast.literal_eval(file.read(header_bytes).decode("utf-8" if version == (3, 0) else "latin-1"))
    return tuple(map(int, header["shape"])), header["fortran_order"], np.lib.format.descr_to_dtype(header["descr"])


class _ArrayReader:
    """Reads the rows of one array in `.npy` format. The constructor consumes the header."""

    def __init__(self, file: IO[bytes], location: str) -> None:
        self._file, self._location = file, location
        with wrap_input_errors(location):
            self.shape, self._is_fortran_order, self.dtype = _read_header(file)
            if self.dtype.hasobject:
                raise ValueError(
                    "the array contains pickled Python objects, which are never loaded; save numbers or strings"
                )
            if not self.shape or min(self.shape) < 0:
                raise ValueError(f"expected an array with one row per sample, found shape {self.shape}")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def format_row_type(self) -> str:
        name = "text" if self.dtype.kind in "SU" else "record" if self.dtype.names else self.dtype.name
        return f"{name}{list(self.shape[1:]) or ''}"

    def iter_arrays(self, block_rows: int) -> Iterator[NDArray[Any]]:
        bounds = ((start, min(start + block_rows, self.shape[0])) for start in range(0, self.shape[0], block_rows))
        with wrap_input_errors(self._location):
            needs_transpose = self._is_fortran_order and self.row_bytes
            yield from self._iter_fortran_order(bounds) if needs_transpose else self._iter_c_order(bounds)

    def _iter_c_order(self, bounds: Iterator[tuple[int, int]]) -> Iterator[NDArray[Any]]:
        for start, stop in bounds:
            data = self._file.read((stop - start) * self.row_bytes)
            if len(data) < (stop - start) * self.row_bytes:
                row = start + len(data) // self.row_bytes
                raise ValueError(f"the array is truncated at row {row}; expected {self.shape[0]} rows")
            yield np.ndarray((stop - start, *self.shape[1:]), self.dtype, data)
        if self._file.read(1):
            raise ValueError(f"trailing data after the array's {self.shape[0]} rows; save one array per file")

    def _iter_fortran_order(self, bounds: Iterator[tuple[int, int]]) -> Iterator[NDArray[Any]]:
        """Each row is strided across the whole file, so this needs random access, which a zip member lacks."""
        with contextlib.ExitStack() as exit_stack:
            file, data_offset = self._file, self._file.tell()
            if isinstance(file, zipfile.ZipExtFile):
                file, data_offset = exit_stack.enter_context(tempfile.TemporaryFile()), 0
                shutil.copyfileobj(self._file, file)
            actual_bytes = file.seek(0, os.SEEK_END) - data_offset
            if actual_bytes != (expected_bytes := self.shape[0] * self.row_bytes):
                raise ValueError(f"expected {expected_bytes} bytes of data, found {actual_bytes}")
            for start, stop in bounds:
                yield self._gather_rows(file, data_offset, start, stop)

    def _gather_rows(self, file: IO[bytes], data_offset: int, start: int, stop: int) -> NDArray[Any]:
        """Map a few columns at a time, because the kernel also makes the pages around each access resident."""
        column_count, column_bytes = math.prod(self.shape[1:]), self.shape[0] * self.dtype.itemsize
        columns = np.empty((column_count, stop - start), self.dtype)
        step = max(1, 2 * blocks.BLOCK_BYTES // column_bytes)
        for first_column in range(0, column_count, step):
            target = columns[first_column : first_column + step]
            offset = data_offset + first_column * column_bytes
            target[:] = np.memmap(file, self.dtype, "r", offset, (len(target), self.shape[0]))[:, start:stop]
        return columns.reshape(*self.shape[:0:-1], stop - start).T


def read_npy(paths: Sequence[Path], options: ReadOptions) -> Iterator[RowBlock]:
    row_types = []
    for path in paths:
        with wrap_input_errors(path), open_for_metadata(path) as file:
            row_types.append(_ArrayReader(file, str(path)).format_row_type())
        # Files with different row types are usually the fields of a dataset (x.npy and y.npy), not its shards.
        if row_types[-1] != row_types[0]:
            raise InputError(
                f"{path} has rows of type {row_types[-1]}, but {paths[0]} has rows of type {row_types[0]}. Multiple "
                ".npy files are read as shards of one array; to read them as fields, save them in one .npz file"
            )
    for path in paths:
        with wrap_input_errors(path), path.open("rb") as file:
            yield from _iter_blocks(path, {NPY_FIELD_NAME: _ArrayReader(file, str(path))}, unpack_records=True)


def read_npz(paths: Sequence[Path], options: ReadOptions) -> Iterator[RowBlock]:
    for path in paths:
        with wrap_input_errors(path), zipfile.ZipFile(path) as archive, contextlib.ExitStack() as exit_stack:
            member_names = {name.removesuffix(".npy"): name for name in archive.namelist()}
            readers = {
                key: _ArrayReader(exit_stack.enter_context(archive.open(name)), f"{path}, array {key!r}")
                for key, name in member_names.items()
            }
            lengths = {key: reader.shape[0] for key, reader in readers.items()}
            if len(set(lengths.values())) != 1:
                raise ValueError(f"expected arrays of equal length, found the lengths {lengths}")
            yield from _iter_blocks(path, readers, unpack_records=False)


def _iter_blocks(path: Path, readers: dict[str, _ArrayReader], unpack_records: bool) -> Iterator[RowBlock]:
    row_bytes = sum(reader.row_bytes for reader in readers.values())
    row_limits = [get_max_block_rows(reader.dtype, reader.shape[1:]) for reader in readers.values()]
    block_rows = max(1, min(blocks.BLOCK_BYTES // max(row_bytes, 1), *row_limits))
    # strict=True reads every array to its end, which is when zipfile verifies the CRC.
    for index, arrays in enumerate(zip(*(reader.iter_arrays(block_rows) for reader in readers.values()), strict=True)):
        columns = dict(zip(readers, arrays))
        if unpack_records and arrays[0].dtype.names and arrays[0].ndim == 1:
            columns = {name: arrays[0][name] for name in arrays[0].dtype.names}
        yield create_block(convert_columns(columns), path, index * block_rows)

"""INT96 timestamps, which Spark, Hive and Impala write. No 64-bit unit has both their range and their precision."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.storage.errors import InputError, wrap_input_errors
from feedline.storage.readers.parquet_plan import get_leaf_array, open_parquet
from feedline.storage.remote.source_files import RemoteFile, open_for_metadata

_NANOSECONDS_PER_SECOND = 10**9
_MAX_MICROSECOND_SECONDS = 2**63 // 10**6
# PyArrow reads the Julian day as unsigned, so a negative one gives at least this many seconds since 1970.
_NEGATIVE_DAY_SECONDS = (2**31 - 2440588) * 86400
_SCAN_BATCH_ROWS = 1 << 14


@dataclasses.dataclass
class Int96Plan:
    unit: str = "ns"
    # Microseconds for the values that PyArrow misreads, by file, column name and row.
    corrections: dict[Path, dict[str, dict[int, int]]] = dataclasses.field(default_factory=dict)

    def correct_batch(self, batch: Any, path: Path, first_row: int) -> Any:
        for name, values_by_row in self.corrections.get(path, {}).items():
            index = batch.schema.get_field_index(name)
            values = batch.column(index).view(pa.int64()).to_pylist()
            values = [values_by_row.get(row, value) for row, value in enumerate(values, first_row)]
            batch = batch.set_column(index, batch.field(index), pa.array(values, batch.field(index).type))
        return batch


def plan_int96(paths: Sequence[Path]) -> Int96Plan:
    """Choose one unit for all files: nanoseconds, or microseconds if a value is outside the years 1677 to 2262."""
    plan = Int96Plan()
    range_location = precision_location = None
    for path in paths:
        with wrap_input_errors(path):
            for column, first_row, seconds, nanoseconds in _iter_timestamps(path):
                location = f"{path}, column {column.path!r}"
                if (nanoseconds // _NANOSECONDS_PER_SECOND != seconds).any():
                    range_location = range_location or location
                # Both terms wrap around, and their difference is exact.
                fractions = nanoseconds - seconds * _NANOSECONDS_PER_SECOND
                is_in_range = np.abs(seconds) < _MAX_MICROSECOND_SECONDS
                if (fractions[is_in_range] % 1000).any():
                    precision_location = precision_location or location
                for index in np.flatnonzero(~is_in_range).tolist():
                    microseconds = _recover_microseconds(int(seconds[index]), int(fractions[index]))
                    if microseconds is None or column.path != column.name:
                        raise InputError(f"{location}: an INT96 timestamp is out of range for 64-bit microseconds")
                    plan.corrections.setdefault(path, {}).setdefault(column.name, {})[first_row + index] = microseconds
        if range_location and precision_location:
            raise InputError(
                f"{range_location} has an INT96 timestamp outside the years 1677 to 2262, and {precision_location} "
                "has one with nanoseconds; no 64-bit unit holds both. To drop the nanoseconds, pass "
                'pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us") as the source'
            )
    plan.unit = "us" if range_location else "ns"
    return plan


def _iter_timestamps(path: Path) -> Iterator[tuple[Any, int, NDArray[np.int64], NDArray[np.int64]]]:
    """Yield each INT96 column in batches: its schema, first row, seconds, and nanoseconds modulo 2**64."""
    if isinstance(path, RemoteFile):  # few files have such columns, and the others must not be downloaded twice
        with open_for_metadata(path) as footer, open_parquet(footer) as file:
            if all(column.physical_type != "INT96" for column in file.schema):
                return
    with open_parquet(path) as file:
        for index, column in enumerate(file.schema):
            if column.physical_type != "INT96":
                continue
            with open_parquet(path, metadata=file.metadata, coerce_int96_timestamp_unit="s") as seconds_file:
                arguments = _SCAN_BATCH_ROWS, range(file.num_row_groups), [index]
                first_row = 0
                for batches in zip(seconds_file.reader.iter_batches(*arguments), file.reader.iter_batches(*arguments)):
                    arrays = (get_leaf_array(batch.column(0)).view(pa.int64()) for batch in batches)
                    seconds, nanoseconds = (array.fill_null(0).to_numpy() for array in arrays)
                    yield column, first_row, seconds, nanoseconds
                    first_row += len(batches[0])


def _recover_microseconds(seconds: int, fraction: int) -> int | None:
    """Spark converts microseconds with wrapping arithmetic, so an extreme value gets a negative day and time."""
    nanoseconds = seconds * _NANOSECONDS_PER_SECOND + fraction - 2**32 * 86400 * _NANOSECONDS_PER_SECOND
    if nanoseconds % 1000:
        nanoseconds -= 2**64
    microseconds = nanoseconds // 1000
    if microseconds < -(2**63):
        microseconds += 2**64
    is_valid = seconds >= _NEGATIVE_DAY_SECONDS and not nanoseconds % 1000 and microseconds >= -(2**63)
    return microseconds if is_valid else None

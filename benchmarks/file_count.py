"""The time to open a local store and to append to it, by its number of files."""

import dataclasses
import os
import statistics
import tempfile
from pathlib import Path

import feedline as fl
from benchmarks.harness import time_call
from feedline.storage.file_list import MAX_INLINE_FILES, format_file_name
from feedline.storage.manifest import Manifest
from feedline.storage.transaction import open_transaction

FILE_COUNTS = 100, 1000, 10_000, 100_000
ROWS = [{"id": index, "tokens": [7] * index} for index in range(10)]
# Includes appends that write a page.
APPEND_COUNT = 2 * MAX_INLINE_FILES
# File systems limit the hard links to one file.
MAX_LINK_COUNT = 1000


def create_store(directory, file_count):
    """Commit links to copies of one file, which is much faster than `file_count` appends."""
    fl.write(directory, ROWS)
    with open_transaction(directory) as transaction:
        entry, files = transaction.base_manifest.splits["train"], []
        first_file = entry.files[0]
        for file_index in range(1, file_count):
            path = directory / format_file_name("train", file_index, transaction.record.transaction_id)
            if file_index % MAX_LINK_COUNT == 1:
                link_target = path
                path.write_bytes((directory / first_file.name).read_bytes())
            else:
                os.link(link_target, path)
            files.append(dataclasses.replace(first_file, name=path.name))
        transaction.commit_manifest(Manifest({"train": entry.append_files(files, entry.field)}))


def measure_store(directory, file_count):
    store = fl.open(directory)
    assert len(store) == file_count * len(ROWS) and store[-1]["id"] == ROWS[-1]["id"]
    open_seconds = statistics.median(time_call(lambda: fl.open(directory)) for _ in range(5))
    read_seconds = statistics.median(time_call(lambda: fl.open(directory)[-1]) for _ in range(5))
    append_seconds = [time_call(lambda: fl.write(directory, ROWS, mode="append")) for _ in range(APPEND_COUNT)]
    assert len(fl.open(directory)) == (file_count + APPEND_COUNT) * len(ROWS)
    return open_seconds, read_seconds, statistics.mean(append_seconds), max(append_seconds)


def measure_table():
    rows = [["Files", "Open", "Open and read one row", "Append, mean", "Append, slowest"]]
    for file_count in FILE_COUNTS:
        with tempfile.TemporaryDirectory() as name:
            create_store(Path(name), file_count)
            timings = measure_store(Path(name), file_count)
        rows.append([f"{file_count:,}", *(f"{seconds * 1000:.1f} ms" for seconds in timings)])
    return rows


def generate_cases():
    return ()

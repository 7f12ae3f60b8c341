import contextlib
import os

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.storage import blocks

ROW_COUNT = 600


def create_columns(start=0, stop=ROW_COUNT):
    ids = np.arange(start, stop)
    return pa.table(
        {
            "id": ids,
            "episode": ids // 37,
            "payload": pa.FixedSizeListArray.from_arrays(ids.repeat(256).astype(np.int32), 256),
            "tokens": [list(range(index, index + 1 + index % 9)) for index in ids.tolist()],
            "name": [f"class {index % 5}" for index in ids],
            "score": [None if index % 7 == 3 else index / 2 for index in ids.tolist()],
        }
    )


def write_small_blocks(path, source, block_bytes=32 << 10, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 2 * block_bytes)
        return fl.write(path, source, **options)


def list_cached_blocks(cache_dir):
    return [path for path in cache_dir.glob("blocks-*/*") if not path.name.startswith(".")]


def measure_cache_bytes(cache_dir):
    byte_count = 0
    for path in list_cached_blocks(cache_dir):
        with contextlib.suppress(FileNotFoundError):
            byte_count += path.stat().st_size
    return byte_count


def flip_bit(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def find_payload(directory, row):
    """Return the file and the offset of the payload of `row`."""
    for path in directory.glob("*.arrow"):
        if (offset := path.read_bytes().find(np.full(256, row, np.int32).tobytes())) >= 0:
            return path, offset + 512
    raise LookupError(row)


def read_epoch_ids(dataset, batch_size=32, **options):
    ids = []
    for batch in fl.DataLoader(dataset, batch_size, **options):
        assert (batch["payload"] == batch["id"][:, None]).all()
        ids += batch["id"].tolist()
    return ids

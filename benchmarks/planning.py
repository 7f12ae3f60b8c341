"""The time to the first batch and the private memory of one rank, for 10 and 100 million documents.

Each measurement runs in a fresh process. The tokens are a sparse file of zeros, because planning reads only lengths.
"""

import os
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import feedline as fl
from benchmarks.packing import EOS_TOKEN, generate_lengths
from benchmarks.scale import call_in_subprocess

DOCUMENT_COUNTS = 10_000_000, 100_000_000
ROW_LENGTH, MAX_TOKENS = 4096, 1 << 16

LOADER_FACTORIES = {
    "pack": lambda store: fl.DataLoader(fl.pack(store, "tokens", ROW_LENGTH, dtype=torch.int64), 16, shuffle=True),
    "chunk": lambda store: fl.DataLoader(fl.chunk(store, "tokens", ROW_LENGTH, eos=EOS_TOKEN), 16, shuffle=True),
    "max_tokens": lambda store: fl.DataLoader(store, shuffle=True, max_tokens=MAX_TOKENS, length="tokens", pad=0),
}


def write_documents(directory, document_count):
    offsets = np.concatenate([[0], generate_lengths(document_count, 600).clip(max=MAX_TOKENS).cumsum()])
    offsets.tofile(f"{directory}/offsets")
    with open(f"{directory}/tokens", "wb") as file:
        file.truncate(2 * int(offsets[-1]))


def open_documents(directory):
    offsets, tokens = np.memmap(f"{directory}/offsets", np.int64, "r"), np.memmap(f"{directory}/tokens", np.uint16, "r")
    return fl.open(pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, tokens)}))


def get_private_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_first_batch(loader_name, directory):
    """Return the seconds to the first batch and checkpoint, and the peak growth of private memory in megabytes."""
    os.environ["FEEDLINE_CACHE_DIR"] = f"{directory}/cache-{loader_name}"
    store, create_loader = open_documents(directory), LOADER_FACTORIES[loader_name]
    next(iter(create_loader(store.subset([0]))))
    megabytes, is_done = [get_private_megabytes()], threading.Event()

    def sample_memory():
        while not is_done.wait(0.005):
            megabytes.append(get_private_megabytes())

    threading.Thread(target=sample_memory, daemon=True).start()
    start_time = time.perf_counter()
    loader = create_loader(store)
    next(iter(loader))
    loader.state_dict()
    seconds = time.perf_counter() - start_time
    is_done.set()
    return [seconds, max(*megabytes, get_private_megabytes()) - megabytes[0]]


def measure_table():
    rows = [["Plan", "Documents", "First run", "Later run or rank", "Peak private memory", "Cached for all ranks"]]
    for document_count in DOCUMENT_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            call_in_subprocess(write_documents, directory, document_count)
            for name in LOADER_FACTORIES:
                runs = [call_in_subprocess(measure_first_batch, name, directory) for _ in range(2)]
                cached_bytes = sum(path.stat().st_size for path in Path(directory, f"cache-{name}").glob("*/*"))
                memory_cells = f"{max(megabytes for _, megabytes in runs):.0f} MB", f"{cached_bytes / 1e6:.0f} MB"
                time_cells = [f"{seconds:.2f} s" for seconds, _ in runs]
                rows.append([f"`{name}`", f"{document_count:,}", *time_cells, *memory_cells])
    return rows

"""Memory and time at a base row count and at ten times that count. Each measurement runs in a fresh process."""

import importlib
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import feedline as fl
from benchmarks import workloads
from benchmarks.harness import Benchmark, Case, SelfTimedContender, time_call
from benchmarks.workloads import consume_batches

BASE_ROW_COUNTS = {"28x28 uint8": 60_000, "RL fields": 100_000, "3x224x224 uint8": 4096, "tokens, budgeted": 50_000}
COLUMN_GENERATORS = {
    "28x28 uint8": workloads.generate_digits,
    "RL fields": workloads.generate_transitions,
    "3x224x224 uint8": workloads.generate_images,
}


def get_anonymous_megabytes():
    return sum(mapping.anonymous for mapping in psutil.Process().memory_maps()) / 1e6


def get_peak_megabytes():
    # Unlike getrusage's ru_maxrss, VmHWM is not inherited from the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def create_sample_pool(workload_name):
    if workload_name in COLUMN_GENERATORS:
        return workloads.ColumnDataset(COLUMN_GENERATORS[workload_name](100))
    return workloads.ColumnDataset({"tokens": workloads.generate_sequences(1000)})


def create_loader(workload_name, store):
    if workload_name in COLUMN_GENERATORS:
        return fl.DataLoader(store, batch_size=64, shuffle=True)
    return fl.DataLoader(store, shuffle=True, max_tokens=16384, length="tokens", pad=0)


def write_store(output_directory, sample_pool, row_count):
    return fl.write(output_directory, (sample_pool[index % len(sample_pool)] for index in range(row_count)))


def measure_write(workload_name, row_count, directory):
    """Write a store under `directory`. Return the seconds taken and the peak RSS growth in megabytes."""
    sample_pool = create_sample_pool(workload_name)
    consume_batches(create_loader(workload_name, fl.write(f"{directory}/warmup", sample_pool)))
    baseline_megabytes = psutil.Process().memory_info().rss / 1e6
    write_seconds = time_call(lambda: write_store(f"{directory}/store", sample_pool, row_count))
    return [write_seconds, get_peak_megabytes() - baseline_megabytes]


def measure_epochs(workload_name, directory):
    """Return the median seconds per epoch, and the anonymous memory growth in megabytes after epochs 2 and 10."""
    consume_batches(create_loader(workload_name, fl.open(f"{directory}/warmup").subset([0])))
    baseline_megabytes = get_anonymous_megabytes()
    loader = create_loader(workload_name, fl.open(f"{directory}/store"))
    epoch_seconds, growth_megabytes = [], []
    for _ in range(10):
        epoch_seconds.append(time_call(lambda: consume_batches(loader)))
        growth_megabytes.append(get_anonymous_megabytes() - baseline_megabytes)
    return [statistics.median(epoch_seconds), growth_megabytes[1], growth_megabytes[-1]]


def call_in_subprocess(function, *args):
    """Call a module-level `function` in a fresh process. `args` and the return value must be JSON-serializable."""
    command = [sys.executable, "-m", "benchmarks.scale", function.__module__, function.__name__, json.dumps(args)]
    return json.loads(subprocess.check_output(command))


def measure_table():
    rows = [["Samples", "Count", "Write", "Write's peak", "Epoch", "Loader's private memory, epochs 2 and 10"]]
    for workload_name, base_row_count in BASE_ROW_COUNTS.items():
        for row_count in (base_row_count, 10 * base_row_count):
            with tempfile.TemporaryDirectory() as directory:
                write_seconds, write_megabytes = call_in_subprocess(measure_write, workload_name, row_count, directory)
                epoch_seconds, *loader_megabytes = call_in_subprocess(measure_epochs, workload_name, directory)
            write_cells = f"{write_seconds:.2f} s", f"{write_megabytes:.0f} MB"
            epoch_cells = f"{epoch_seconds * 1000:.1f} ms", "{:.1f} MB, {:.1f} MB".format(*loader_megabytes)
            rows.append([workload_name, f"{row_count:,}", *write_cells, *epoch_cells])
    return rows


def prepare_write(context, workload_name, row_count):
    sample_pool, store_directory = create_sample_pool(workload_name), context.directory / "store"

    def time_write():
        seconds = time_call(lambda: write_store(store_directory, sample_pool, row_count))
        shutil.rmtree(store_directory)
        return seconds

    return Benchmark({"feedline": SelfTimedContender(time_write)}, item_count=row_count)


def prepare_epoch(context, workload_name, row_count):
    write_store(context.directory, create_sample_pool(workload_name), row_count)
    loader = create_loader(workload_name, fl.open(context.directory))
    return Benchmark({"feedline": lambda: consume_batches(loader)}, item_count=row_count)


def generate_cases():
    """Yield the timed cells of `measure_table`, for `benchmarks.compare`.

    Writes at ten times the base row count, and the 6 GB image store, are omitted because they would take minutes.
    """
    for workload_name, base_row_count in BASE_ROW_COUNTS.items():
        yield Case(f"Write: {workload_name}, {base_row_count:,} rows", prepare_write, workload_name, base_row_count)
        for multiplier in (1,) if workload_name == "3x224x224 uint8" else (1, 10):
            row_count = multiplier * base_row_count
            yield Case(f"Epoch: {workload_name}, {row_count:,} rows", prepare_epoch, workload_name, row_count)


def main():
    module_name, function_name, encoded_args = sys.argv[1:]
    function = getattr(importlib.import_module(module_name), function_name)
    print(json.dumps(function(*json.loads(encoded_args))))


if __name__ == "__main__":
    main()

"""Shuffled epochs of 4 KB rows: from MinIO on loopback, and from a local store that is not in the page cache."""

import atexit
import concurrent.futures
import contextlib
import functools
import gc
import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import feedline as fl
from benchmarks import peers, remote_peers
from benchmarks.harness import Benchmark, Case, SelfTimedContender, time_call
from benchmarks.workloads import consume_batches
from tests.support.minio import MinioServer, isolate_environment
from tests.support.proxy import start_latency_proxy

ROW_BYTES, BATCH_SIZE, LATENCY_SECONDS = 4096, 256, 0.05
# An epoch of a peer over the large dataset would take too long.
SMALL_ROW_COUNT, LARGE_ROW_COUNT = 1 << 16, 1 << 18
PEER_WORKER_COUNTS = 0, 2
DOWNLOAD_RANGE_BYTES = 8 << 20


def generate_batches(row_count):
    generator = np.random.default_rng(0)
    for start in range(0, row_count, 4096):
        values = generator.integers(0, 1 << 31, (4096, ROW_BYTES // 4), np.int32)
        values[:, 0] = ids = np.arange(start, start + 4096)
        yield {"id": ids, "values": values}


def generate_samples(row_count):
    for batch in generate_batches(row_count):
        yield from ({"id": id_, "values": row} for id_, row in zip(batch["id"].tolist(), batch["values"]))


def check_epoch(batches, row_count):
    ids = []
    for batch in batches:
        assert batch["values"].shape[1:] == (ROW_BYTES // 4,)
        assert torch.equal(batch["values"][:, 0].long(), batch["id"].long())
        ids.append(batch["id"].clone())
    assert torch.equal(torch.cat(ids).sort().values, torch.arange(row_count))


class Environment:
    """The server and the datasets that all rows share. Each is created on first use, and removed at exit."""

    def __init__(self):
        self._urls, self._cache_indices, self.exit_stack = {}, itertools.count(), contextlib.ExitStack()
        atexit.register(self.exit_stack.close)

    @functools.cached_property
    def directory(self):
        return Path(self.exit_stack.enter_context(tempfile.TemporaryDirectory()))

    @functools.cached_property
    def minio(self):
        isolate_environment()
        server = self.exit_stack.enter_context(MinioServer(self.directory / "minio"))
        os.environ.update(server.environment)
        return server

    def select_endpoint(self, endpoint):
        os.environ["AWS_ENDPOINT_URL"] = os.environ["S3_ENDPOINT_URL"] = endpoint or self.minio.endpoint

    def write_dataset(self, library, row_count):
        if not (path := self.directory / f"{library}-{row_count}").exists():
            if library == "feedline":
                fl.write(path, generate_batches(row_count), batched=True)
            elif library == "Mosaic":
                columns = {"id": "int", "values": f"ndarray:int32:{ROW_BYTES // 4}"}
                remote_peers.write_mosaic(generate_samples(row_count), columns, path)
            else:
                peers.write_litdata(generate_samples(row_count), path)
        return path

    def upload_dataset(self, library, row_count):
        path = self.write_dataset(library, row_count)
        if path not in self._urls:
            self._urls[path] = f"s3://test/{path.name}"
            self.minio.upload_directory(path, self._urls[path])
            os.sync()
        return self._urls[path]

    @contextlib.contextmanager
    def create_cache_directory(self):
        directory = self.directory / f"cache-{next(self._cache_indices)}"
        try:
            yield directory
        finally:
            gc.collect()
            shutil.rmtree(directory, ignore_errors=True)


ENVIRONMENT = Environment()


def create_feedline_loader(url, cache_directory, batch_size):
    return fl.DataLoader(fl.open(url, cache_dir=cache_directory), batch_size, shuffle=True)


def list_loader_factories(row_count, include_peers):
    """Return a function from a cache directory to a loader, for each contender."""
    url = ENVIRONMENT.upload_dataset("feedline", row_count)
    factories = {"feedline": functools.partial(create_feedline_loader, url, batch_size=BATCH_SIZE)}
    peer_factories = {"Mosaic": remote_peers.create_mosaic_loader, "LitData": remote_peers.create_litdata_loader}
    for (name, create_loader), count in itertools.product(peer_factories.items(), PEER_WORKER_COUNTS * include_peers):
        url, options = ENVIRONMENT.upload_dataset(name, row_count), {"batch_size": BATCH_SIZE, "num_workers": count}
        factories[f"{name} ({count} workers)"] = functools.partial(create_loader, url, **options)
    return factories


def create_cold_contender(create_loader, row_count, endpoint=None, batch_count=None):
    """Time opening the dataset with an empty cache, and reading from it. The first round checks the samples."""
    round_indices = itertools.count()

    def time_round():
        ENVIRONMENT.select_endpoint(endpoint)
        with ENVIRONMENT.create_cache_directory() as cache_directory:
            started, batches = time.perf_counter(), iter(create_loader(cache_directory))
            if next(round_indices) or batch_count:
                consume_batches(itertools.islice(batches, batch_count))
            else:
                check_epoch(batches, row_count)
            seconds = time.perf_counter() - started
            del batches
        if batch_count:
            time.sleep(0.5)  # downloads that are in flight must not slow the next contender
        return seconds

    return SelfTimedContender(time_round)


def prepare_first_epoch(context):
    factories = list_loader_factories(SMALL_ROW_COUNT, context.include_peers)
    contenders = {name: create_cold_contender(each, SMALL_ROW_COUNT) for name, each in factories.items()}
    return Benchmark(contenders, {"Mosaic": 5, "LitData": 5}, SMALL_ROW_COUNT, "rows", min_round_count=1)


def download_objects(prefix, thread_count):
    """Fetch every byte into memory, with no checksum, cache or decoding."""
    import obstore.store

    options = ENVIRONMENT.minio.storage_options
    store = obstore.store.S3Store("test", **options, region="us-east-1", client_options={"allow_http": True})
    ranges = [
        (entry["path"], start, min(start + DOWNLOAD_RANGE_BYTES, entry["size"]))
        for entry in store.list(prefix).collect()
        for start in range(0, entry["size"], DOWNLOAD_RANGE_BYTES)
    ]
    with concurrent.futures.ThreadPoolExecutor(thread_count) as executor:
        sizes = executor.map(lambda each: len(store.get_range(each[0], start=each[1], end=each[2])), ranges)
        assert sum(sizes) > LARGE_ROW_COUNT * ROW_BYTES


def prepare_download_limit(context):
    create_loader = list_loader_factories(LARGE_ROW_COUNT, False)["feedline"]
    download = functools.partial(download_objects, f"feedline-{LARGE_ROW_COUNT}")
    contenders = {"feedline": create_cold_contender(create_loader, LARGE_ROW_COUNT)}
    contenders |= {f"bare download ({count} threads)": functools.partial(download, count) for count in (4, 16)}
    return Benchmark(context.select_contenders(contenders), {"bare download": 0.6}, LARGE_ROW_COUNT, "rows")


def prepare_latency(context):
    """Both contenders pass through a proxy, which takes a share of the cores."""
    create_loader, contenders = list_loader_factories(LARGE_ROW_COUNT, False)["feedline"], {}
    for name, seconds in {"feedline": LATENCY_SECONDS, "no latency": 0}.items():
        endpoint = context.exit_stack.enter_context(start_latency_proxy(ENVIRONMENT.minio.endpoint, seconds))
        contenders[name] = create_cold_contender(create_loader, LARGE_ROW_COUNT, endpoint)
    return Benchmark(context.select_contenders(contenders), {"no latency": 0.7}, LARGE_ROW_COUNT, "rows")


def prepare_first_batch(context):
    """The peers read the small dataset, which can only shorten their time."""
    factories = list_loader_factories(SMALL_ROW_COUNT, context.include_peers)
    factories |= list_loader_factories(LARGE_ROW_COUNT, False)
    endpoint = context.exit_stack.enter_context(start_latency_proxy(ENVIRONMENT.minio.endpoint, LATENCY_SECONDS))
    names = [name for name in factories if "2 workers" not in name]
    contenders = {name: create_cold_contender(factories[name], 0, endpoint, 1) for name in names}
    return Benchmark(contenders, min_round_count=1)


def prepare_cached_epoch(context):
    ENVIRONMENT.select_endpoint(None)
    store = fl.open(ENVIRONMENT.write_dataset("feedline", SMALL_ROW_COUNT))
    loaders = context.select_contenders({"local store": fl.DataLoader(store, BATCH_SIZE, shuffle=True)})
    for name, create_loader in list_loader_factories(SMALL_ROW_COUNT, context.include_peers).items():
        loaders[name] = create_loader(context.exit_stack.enter_context(ENVIRONMENT.create_cache_directory()))
    # The warm-up call fills the cache.
    contenders = {name: functools.partial(consume_batches, loader) for name, loader in loaders.items()}
    return Benchmark(contenders, {"local store": 0.8}, SMALL_ROW_COUNT, "rows", min_round_count=1)


def evict_pages(directory):
    gc.collect()  # pages that are mapped stay
    for path in directory.glob("*.arrow"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_files(directory):
    buffer = bytearray(DOWNLOAD_RANGE_BYTES)
    for path in sorted(directory.glob("*.arrow")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def read_local_batches(directory, shuffle, batch_count):
    consume_batches(itertools.islice(fl.DataLoader(fl.open(directory), BATCH_SIZE, shuffle), batch_count))


def prepare_cold_store(context, shuffle, fraction, target_ratio):
    """Only the start of a full shuffle is timed, because later rows would be found in the page cache."""
    directory = ENVIRONMENT.write_dataset("feedline", LARGE_ROW_COUNT)
    check_epoch(fl.DataLoader(fl.open(directory), BATCH_SIZE, shuffle), LARGE_ROW_COUNT)

    def time_cold_read(read, read_fraction):
        evict_pages(directory)
        return time_call(read) / read_fraction

    read_batches = functools.partial(
        read_local_batches, directory, shuffle, int(fraction * LARGE_ROW_COUNT / BATCH_SIZE)
    )
    contenders = {
        "feedline": SelfTimedContender(lambda: time_cold_read(read_batches, fraction)),
        "reading in order": SelfTimedContender(lambda: time_cold_read(lambda: read_files(directory), 1)),
    }
    return Benchmark(context.select_contenders(contenders), target_ratio, LARGE_ROW_COUNT, "rows")


def generate_cases():
    yield Case("First epoch, empty cache, 256 MiB", prepare_first_epoch)
    yield Case("First epoch, empty cache, 1 GiB", prepare_download_limit)
    yield Case("First epoch, 1 GiB, 50 ms added to each request", prepare_latency)
    yield Case("Open and first batch, 50 ms added to each request", prepare_first_batch)
    yield Case("Later epochs, cached, 256 MiB", prepare_cached_epoch)
    title = "Local store, 1 GiB, cold page cache"
    yield Case(f"{title}, first 1/16 of a full shuffle", prepare_cold_store, True, 1 / 16, {})
    target_ratio = {"reading in order": 0.7}
    yield Case(f"{title}, BlockShuffle", prepare_cold_store, fl.BlockShuffle(), 1, target_ratio)

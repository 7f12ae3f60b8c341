import multiprocessing
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import feedline as fl
from feedline.storage.paging import cached_files
from feedline.storage.paging.cache_space import open_locked
from tests.storage.paging.helpers import (
    ROW_COUNT,
    create_columns,
    find_payload,
    flip_bit,
    list_cached_blocks,
    measure_cache_bytes,
    read_epoch_ids,
    write_small_blocks,
)
from tests.support.helpers import assert_same, run_python, wait_until

ALL_IDS = list(range(ROW_COUNT))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_small_blocks(tmp_path_factory.mktemp("store"), create_columns()).source.directory


@pytest.fixture
def open_remote(minio, bucket_url, proxy, directory, tmp_path):
    minio.upload_directory(directory, bucket_url)

    def open_store(max_retries=2, **options):
        storage_options = proxy.storage_options | {"timeout": 5, "max_retries": max_retries} | options.pop("extra", {})
        return fl.open(bucket_url, storage_options=storage_options, cache_dir=tmp_path / "cache", **options)

    return open_store


def count_block_requests(proxy):
    return sum(request.response_bytes > 20_000 for request in proxy.requests)


def test_only_needed_bytes_are_downloaded(open_remote, proxy, directory):
    store, local = open_remote(), fl.open(directory)
    assert (len(store), store.schema, proxy.request_count) == (ROW_COUNT, local.schema, 1)
    assert store.get_fingerprint() == local.get_fingerprint()
    chunks, episode = fl.chunk(store, "tokens", 32), store.select(["id", "episode"]).filter(pc.field("episode") == 4)
    assert len(fl.pack(store, ["tokens"], 16)) >= len(chunks) > 0
    assert len(fl.windows(store, [0, 1], episode="episode")) == len(fl.windows(local, [0, 1], episode="episode"))
    assert (len(episode), count_block_requests(proxy)) == (37, 0)
    assert_same(store[301], local[301])
    assert count_block_requests(proxy) == 1
    store.verify()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "worker_type": "thread"},
        {"num_workers": 2},
        pytest.param({"num_workers": 2, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_each_block_is_downloaded_once_for_all_workers_and_epochs(open_remote, proxy, options):
    assert sorted(read_epoch_ids(open_remote(), shuffle=True, **options)) == ALL_IDS
    assert 1 < count_block_requests(proxy) <= len(open_remote().source.block_bytes)
    store = open_remote()
    proxy.reset_counters()
    assert sorted(read_epoch_ids(pickle.loads(pickle.dumps(store)), shuffle=True)) == ALL_IDS
    assert proxy.request_count == 0


def test_forked_workers_of_torch_share_a_small_cache(open_remote, tmp_path):
    store = open_remote(cache_bytes=100_000).select(["id"])
    store[0]
    loader = torch.utils.data.DataLoader(store, 50, num_workers=2)
    assert torch.cat([batch["id"] for batch in loader]).tolist() == ALL_IDS
    assert measure_cache_bytes(tmp_path / "cache") <= 100_000


def test_announced_blocks_are_downloaded_and_pinned(open_remote, proxy, tmp_path):
    store = open_remote(cache_bytes=200_000)
    first_rows = store.source.block_offsets[:-1]
    release_blocks = store.source.announce_rows(first_rows[[5, 2]], is_dense=True)
    wait_until(lambda: [path.suffix for path in list_cached_blocks(tmp_path / "cache")] == ["", ""])
    for row in first_rows[8:].tolist():
        store[row]
    proxy.reset_counters()
    assert store[first_rows[[5, 2]]]["id"].tolist() == first_rows[[5, 2]].tolist()
    assert proxy.request_count == 0
    release_blocks()
    with pytest.raises(OSError, match=r"cache_bytes=200,000, but the shuffle window has \d{3},\d{3} bytes"):
        store.source.announce_rows(first_rows)


@pytest.mark.slow
@pytest.mark.parametrize("cache_bytes", [130_000, 300_000, 600_000])
def test_jobs_with_workers_share_a_cache_near_their_window(open_remote, tmp_path, cache_bytes):
    def read_two_epochs(seed):
        store = open_remote(cache_bytes=cache_bytes)
        for _ in range(2):
            ids = read_epoch_ids(store, shuffle=fl.BlockShuffle(100_000), seed=seed, num_workers=seed)
            assert sorted(ids) == ALL_IDS

    jobs = [multiprocessing.get_context("fork").Process(target=read_two_epochs, args=(seed,)) for seed in range(3)]
    for job in jobs:
        job.start()
    while any(job.is_alive() for job in jobs):
        if (usage_path := next((tmp_path / "cache").glob("*/.usage"), None)) is not None:
            with open_locked(usage_path, waits=True):
                assert measure_cache_bytes(tmp_path / "cache") <= cache_bytes
        time.sleep(0.01)
    assert [job.exitcode for job in jobs] == [0, 0, 0]


@pytest.mark.slow
def test_process_exits_while_its_downloads_are_stalled(open_remote, bucket_url, proxy, tmp_path):
    code = f"""
import feedline as fl
store = fl.open({bucket_url!r}, storage_options={proxy.storage_options!r}, cache_dir={str(tmp_path)!r})
store[0]
release_blocks = store.source.announce_rows(store.source.block_offsets[:-1])
store[0]
print("done")
"""
    proxy.choose_fault = lambda request: "stall" if proxy.request_count > 3 else None
    assert run_python(code).strip() == "done"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_epoch_survives_random_faults(open_remote, proxy, seed):
    proxy.inject_random_faults(0.3, seed)
    store = open_remote(max_retries=20, extra={"timeout": 0.5}, cache_bytes=400_000 if seed % 2 else None)
    assert read_epoch_ids(store, on_error="skip", num_workers=seed % 3) == ALL_IDS
    assert any(request.fault for request in proxy.requests)


class WrappedDataset(torch.utils.data.Dataset):
    def __init__(self, store):
        self.store = store

    def __len__(self):
        return len(self.store)

    def __getitem__(self, index):
        try:
            return self.store[index]
        except OSError as error:
            raise ValueError("cannot load the sample") from error


@pytest.mark.parametrize("fault", ["503", "flipped_byte"])
def test_persistent_fault_is_an_error_even_when_samples_are_skipped(open_remote, proxy, fault):
    store = open_remote(max_retries=0)
    store[0]
    proxy.choose_fault = lambda request: fault
    for dataset in store, store.map(dict), WrappedDataset(store):
        with pytest.raises((OSError, ValueError), match=r"cannot (read the split 'train' of s3://test/|load the)"):
            read_epoch_ids(dataset, on_error="skip", as_list=["tokens", "score"])
    proxy.choose_fault = lambda request: None
    assert read_epoch_ids(store) == ALL_IDS


def test_threads_that_wait_for_a_block_index_share_its_failure(open_remote, proxy):
    store = open_remote(max_retries=0)
    proxy.reset_counters()
    proxy.latency_seconds, proxy.choose_fault = 0.5, lambda request: "503"
    indices = store.source.block_offsets[:3].tolist()
    with ThreadPoolExecutor(len(indices)) as executor:
        futures = [executor.submit(store.__getitem__, index) for index in indices]
    assert all("503" in str(future.exception()) for future in futures) and proxy.request_count == 1
    proxy.latency_seconds, proxy.choose_fault = 0, lambda request: None
    assert store[0]["id"] == 0


def test_corrupt_object_is_never_cached(minio, bucket_url, directory, tmp_path):
    shutil.copytree(directory, copy := tmp_path / "copy")
    flip_bit(*find_payload(copy, 300))
    minio.upload_directory(copy, bucket_url)
    store = fl.open(bucket_url, cache_dir=tmp_path, storage_options={"max_retries": 1})
    with pytest.raises(OSError, match=r"\.arrow is corrupt: the checksum of block"):
        store[300]
    assert list_cached_blocks(tmp_path) == []
    with pytest.raises(ValueError, match=r"s3://test/.*is corrupt"):
        store.verify()


def test_cache_never_serves_another_commit(open_remote, minio, bucket_url, tmp_path):
    assert open_remote()[0]["id"] == 0
    write_small_blocks(tmp_path / "other", create_columns(1000, 1000 + ROW_COUNT))
    minio.upload_directory(tmp_path / "other", bucket_url)
    assert open_remote()[0]["id"] == 1000


def test_missing_store_is_named(minio, bucket_url):
    with pytest.raises(FileNotFoundError, match=f"{bucket_url} does not exist: it has no manifest.json"):
        fl.open(bucket_url)


def test_version_1_store_is_read_in_pieces(minio, bucket_url, tmp_path, monkeypatch):
    monkeypatch.setattr(cached_files, "_MAX_REQUEST_BYTES", 1000)
    directory = next((Path(__file__).parents[1] / "version-1").rglob("manifest.json")).parent
    minio.upload_directory(directory, bucket_url)
    for name, expected in fl.open(directory).splits.items():
        indices = np.arange(len(expected))[::-1]
        assert_same(fl.open(bucket_url, split=name, cache_dir=tmp_path)[indices], expected[indices])

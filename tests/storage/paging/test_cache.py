import errno
import multiprocessing
import os
import signal
import threading
import time

import pytest
import xxhash

from feedline.storage.errors import CacheFullError
from feedline.storage.paging import cache as cache_module
from feedline.storage.paging import cache_space
from feedline.storage.paging.cache import CacheOptions, Content
from feedline.storage.paging.retention import Retained
from tests.storage.paging.helpers import flip_bit, list_cached_blocks, measure_cache_bytes

# With its checksum, a block fills two pages.
BLOCK_BYTES, FILE_BYTES = 8192 - 32, 8192
FORK = multiprocessing.get_context("fork")


def create_content(number):
    data = bytes([number]) * BLOCK_BYTES
    return Content(len(data), [data[:100], data[100:]], xxhash.xxh3_128_hexdigest(data))


def load_block(cache, number, on_fetch=lambda number: None):
    buffer = cache.load_block(f"key{number}", BLOCK_BYTES, lambda: on_fetch(number) or create_content(number))
    assert buffer.to_pybytes() == bytes([number]) * BLOCK_BYTES
    return buffer


def list_keys(directory):
    return sorted(path.name for path in list_cached_blocks(directory))


def test_least_recently_used_block_that_is_not_pinned_is_evicted(tmp_path):
    cache = CacheOptions(tmp_path, 3 * FILE_BYTES).open_cache()
    pinned_slice = load_block(cache, 0)[:10]
    for number in 1, 2, 1, 3:
        load_block(cache, number)
    assert list_keys(tmp_path) == ["key0", "key1", "key3"]
    del pinned_slice
    load_block(cache, 1)
    load_block(cache, 4)
    assert list_keys(tmp_path) == ["key1", "key3", "key4"]


def test_full_cache_names_both_sizes(tmp_path):
    cache = CacheOptions(tmp_path, 2 * FILE_BYTES).open_cache()
    pins = [load_block(cache, 0), load_block(cache, 1)]
    with pytest.raises(CacheFullError, match=r"cache_bytes=16,384, but needs 24,576 bytes at once"):
        cache.load_block_or_wait(lambda: load_block(cache, 2), timeout=0.1)
    assert len(list_keys(tmp_path)) == len(pins)
    with pytest.raises(CacheFullError, match=r"cache_bytes=5,000, but one block has 8,192 bytes"):
        load_block(CacheOptions(tmp_path, 5000).open_cache(), 2)


@pytest.mark.parametrize("value", [0, -1, True, 1.5, "10GB"])
def test_invalid_limit_is_rejected(value):
    with pytest.raises(ValueError, match="cache_bytes must be a positive number of bytes"):
        CacheOptions(None, value)


def test_default_limit_leaves_half_of_the_disk(tmp_path, monkeypatch):
    usage = cache_space.shutil.disk_usage(tmp_path)
    monkeypatch.setattr(cache_space.shutil, "disk_usage", lambda path: usage._replace(free=10**6))
    assert CacheOptions(tmp_path).open_cache().max_bytes == 500_000
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "123456")
    assert CacheOptions(tmp_path).open_cache().max_bytes == 123456


def test_cache_is_private(tmp_path):
    (directory := tmp_path / f"blocks-{os.getuid()}").mkdir(0o755)
    load_block(CacheOptions(tmp_path).open_cache(), 0)
    assert not any(path.stat().st_mode & 0o077 for path in [directory, *directory.iterdir()])
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / directory.name).symlink_to(directory)
    with pytest.raises(PermissionError, match="set another cache_dir"):
        CacheOptions(tmp_path / "other").open_cache()


def test_damaged_block_is_fetched_again_and_intact_block_survives_a_reboot(tmp_path, monkeypatch):
    cache, fetched = CacheOptions(tmp_path).open_cache(), []
    for number in range(4):
        load_block(cache, number)
    paths = sorted(list_cached_blocks(tmp_path))
    flip_bit(paths[0], 500)
    os.truncate(paths[1], 0)
    status = paths[2].stat()
    flip_bit(paths[2], 500)
    os.utime(paths[2], ns=(status.st_atime_ns, status.st_mtime_ns))  # as if a power failure had lost the write
    load_block(cache, 0, fetched.append)
    load_block(cache, 1, fetched.append)
    monkeypatch.setattr(cache_module, "get_boot_id", lambda: "next boot")
    load_block(cache, 2, fetched.append)
    load_block(cache, 3, fetched.append)
    assert fetched == [0, 1, 2]


def test_cache_can_be_deleted_while_it_is_used(tmp_path):
    cache = CacheOptions(tmp_path / "cache").open_cache()
    buffer = load_block(cache, 1)
    cache_space.shutil.rmtree(tmp_path / "cache")
    assert load_block(cache, 1).equals(buffer)


def test_full_disk_evicts_blocks_and_then_fails_clearly(tmp_path, monkeypatch):
    def allocate_on_small_disk(descriptor, offset, byte_count):
        if measure_cache_bytes(tmp_path) > 2 * FILE_BYTES:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_space, "_MIN_SPARSE_FREE_BYTES", 2**62)
    monkeypatch.setattr(os, "posix_fallocate", allocate_on_small_disk)
    cache = CacheOptions(tmp_path, 100 * FILE_BYTES).open_cache()
    for number in range(4):
        load_block(cache, number)
    pins = [load_block(cache, 4), load_block(cache, 5)]
    with pytest.raises(CacheFullError, match="its disk is full"):
        load_block(cache, 6)
    assert len(list_keys(tmp_path)) == len(pins)


def test_processes_fetch_each_block_once(tmp_path):
    fetch_counts = FORK.Array("i", 20)

    def count_fetch(number):
        with fetch_counts.get_lock():
            fetch_counts[number] += 1
        time.sleep(0.002)

    def load_all_blocks():
        cache = CacheOptions(tmp_path).open_cache()
        for number in range(20):
            load_block(cache, number, count_fetch)

    workers = [FORK.Process(target=load_all_blocks), FORK.Process(target=load_all_blocks)]
    workers += [threading.Thread(target=load_all_blocks), threading.Thread(target=load_all_blocks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers[:2]] == [0, 0]
    assert list(fetch_counts) == [1] * 20


def test_idle_process_releases_its_blocks_and_child_inherits_no_pins(tmp_path):
    cache, retained = CacheOptions(tmp_path, 2 * FILE_BYTES).open_cache(), Retained()
    retained.value = load_block(cache, 0), load_block(cache, 1)

    def load_two_other_blocks():
        first = cache.load_block_or_wait(lambda: load_block(cache, 2), timeout=20)
        assert first != cache.load_block_or_wait(lambda: load_block(cache, 3), timeout=20)

    (child := FORK.Process(target=load_two_other_blocks)).start()
    child.join()
    assert (child.exitcode, retained.value, list_keys(tmp_path)) == (0, None, ["key2", "key3"])


@pytest.mark.parametrize("kill_count", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_killed_processes_leave_a_valid_cache_within_its_limit(tmp_path, kill_count):
    cache = CacheOptions(tmp_path, 5 * FILE_BYTES).open_cache()

    def load_blocks_forever(is_started):
        for number in range(10**9):
            load_block(cache, number * 7 % 23)
            is_started.value = 1

    for kill_index in range(kill_count):
        is_started = FORK.RawValue("b")
        (child := FORK.Process(target=load_blocks_forever, args=(is_started,))).start()
        while not is_started.value and child.is_alive():
            time.sleep(0.001)
        time.sleep(kill_index * 0.00037 % 0.005)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert measure_cache_bytes(tmp_path) <= cache.max_bytes
        assert len([load_block(cache, number) for number in range(kill_index % 18, kill_index % 18 + 5)]) == 5

"""Atomicity under write errors, concurrent writers and crashes."""

import multiprocessing
import os
import random
import shutil
import signal
import time

import pytest

import feedline as fl
from feedline.storage import blocks, transaction
from tests.storage.helpers import create_samples, read_directory, read_ids
from tests.support.helpers import run_python

FORK_CONTEXT = multiprocessing.get_context("fork")


def test_full_disk_raises_and_leaves_store_unchanged(tmp_path):
    fl.write(tmp_path, create_samples(0, 2))
    files_before = read_directory(tmp_path)
    code = """
        import resource, sys, feedline as fl
        from tests.support.datasets import FunctionDataset, create_numbered_sample
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))  # writes fail as on a full disk
        try:
            fl.write(sys.argv[1], FunctionDataset(5000, create_numbered_sample), mode="append")
        except OSError:
            print("caught")
    """
    assert run_python(code, tmp_path) == "caught\n"
    assert read_directory(tmp_path) == files_before


def test_concurrent_appends_lose_no_samples(tmp_path):
    def append_samples(first_id):
        for start in range(first_id, first_id + 20, 4):
            fl.write(tmp_path / "store", create_samples(start, start + 4), mode="append")

    writers = [FORK_CONTEXT.Process(target=append_samples, args=(first_id,)) for first_id in (0, 20, 40)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(read_ids(fl.open(tmp_path / "store"))) == list(range(60))


@pytest.mark.parametrize("kills_per_operation", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_commits_are_atomic_when_writer_is_killed_at_random_times(tmp_path, monkeypatch, kills_per_operation):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(transaction, "FILE_BYTES", 4000)
    template_directory, directory, rng = tmp_path / "template", tmp_path / "store", random.Random(0)
    for start in (0, 5, 10):
        fl.write(template_directory, create_samples(start, start + 5), mode="append")
    old_ids, new_ids = list(range(15)), list(range(100, 300))
    scenarios = {
        "create": (None, new_ids, lambda: fl.write(directory, create_samples(100, 300))),
        "append": (old_ids, old_ids + new_ids, lambda: fl.write(directory, create_samples(100, 300), mode="append")),
        "overwrite": (old_ids, new_ids, lambda: fl.write(directory, create_samples(100, 300), mode="overwrite")),
        "compact": (old_ids, old_ids, lambda: fl.open(directory).compact()),
    }

    def run_writer(ids_before, operation, kill_delay):
        shutil.rmtree(directory, ignore_errors=True)
        if ids_before:
            shutil.copytree(template_directory, directory)
        start_event = FORK_CONTEXT.Event()
        writer = FORK_CONTEXT.Process(target=lambda: (start_event.set(), operation()))
        writer.start()
        start_event.wait()
        start_time = time.monotonic()
        if kill_delay is not None:
            time.sleep(kill_delay)
            os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        return time.monotonic() - start_time, writer.exitcode

    for ids_before, ids_after, operation in scenarios.values():
        max_delay, kill_count = run_writer(ids_before, operation, None)[0], 0
        while kill_count < kills_per_operation:
            kill_delay = rng.uniform(0, max_delay)
            if run_writer(ids_before, operation, kill_delay)[1] == -signal.SIGKILL:
                kill_count += 1
            else:  # the first run may have overestimated the duration
                max_delay = min(max_delay, 2 * kill_delay)
            actual_ids = read_ids(fl.open(directory)) if (directory / "manifest.json").exists() else None
            assert actual_ids in (ids_before, ids_after)
            store = fl.write(directory, create_samples(-1, 0), mode="append").compact()
            store.verify()
            assert read_ids(store) == [*(actual_ids or []), -1] and not list(directory.glob("*.uncommitted"))

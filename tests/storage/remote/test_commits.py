import concurrent.futures
import contextlib
import os
import pickle
import random
import signal
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.storage import blocks, file_list, transaction
from feedline.storage.blocks import BlockInput, ColumnTypesChanged, RowBlock
from feedline.storage.commit_record import CommitConflictError
from feedline.storage.remote import client_requests, commit_records
from feedline.storage.remote.client import parse_location
from feedline.storage.remote.commit_compaction import compact_remote_store
from feedline.storage.remote.errors import BucketNotFoundError
from feedline.storage.scratch_directory import get_scratch_directory
from feedline.storage.writer import WriteOptions, write_input
from tests.storage.remote.helpers import assert_copy_is_intact, create_rows, is_manifest_put, list_keys, read_ids
from tests.support.minio import SECRET_KEY
from tests.support.proxy import FAULTS
from tests.support.rank_pool import get_forkserver_context


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    monkeypatch.setattr(transaction, "FILE_BYTES", 256)


def compact_url(url, retention_hours=0):
    return compact_remote_store(parse_location(url), retention_hours)


def iter_rows_with_action(rows, action):
    yield from rows
    action()


@pytest.mark.parametrize("compression", [pytest.param(None, marks=pytest.mark.slow), "zstd"])
def test_every_mode_gives_the_same_store_as_a_directory(bucket_url, minio, tmp_path, small_files, compression):
    # The later rows widen the field, so files that are already uploaded must be rewritten.
    widening_rows = [{"id": index, "x": index if index < 60 else None if index % 2 else 0.5} for index in range(70)]
    for arguments in (
        {"samples": widening_rows},
        {"samples": widening_rows[:5], "mode": "append"},
        {"samples": widening_rows[50:], "split": "test"},
        {"samples": widening_rows[55:], "split": "test", "mode": "overwrite"},
    ):
        actual, expected = (fl.write(path, compression=compression, **arguments) for path in (bucket_url, tmp_path))
        assert fl.to_list(list(actual)) == fl.to_list(list(expected))
        assert (actual.schema, actual.get_fingerprint()) == (expected.schema, expected.get_fingerprint())
    assert len(list_keys(bucket_url)) == len(list(tmp_path.glob("*.arrow"))) + 1
    with pytest.raises(FileExistsError, match="already has the split 'train'"):
        fl.write(bucket_url, widening_rows)
    assert_copy_is_intact(minio, bucket_url)


def test_large_file_is_uploaded_while_it_is_written(bucket_url, proxy, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(client_requests, "PART_BYTES", 5 << 20)

    def wait_for_first_part():
        deadline = time.monotonic() + 30
        while not any("partNumber" in request.path for request in proxy.requests):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def lose_first_completion(request):
        is_completion = request.method == "POST" and "uploadId" in request.path
        return "lost_reply" if is_completion and not any(each.fault for each in proxy.requests) else None

    proxy.choose_fault = lose_first_completion
    rows = [{"x": np.full(1 << 20, index, np.uint8)} for index in range(12)]
    fl.write(bucket_url, iter_rows_with_action(rows, wait_for_first_part), storage_options=proxy.storage_options)
    assert [int(sample["x"].max()) for sample in fl.open(bucket_url)] == list(range(12))


def test_write_keeps_few_files_on_disk(bucket_url, small_files):
    file_counts = []

    def iter_rows():
        for row in create_rows(0, 400):
            file_counts.append(len(list(get_scratch_directory().glob("*/*.arrow"))))
            yield row

    fl.write(bucket_url, iter_rows())
    assert len(list_keys(bucket_url)) > 8 and 0 < max(file_counts) <= 2
    assert not list(get_scratch_directory().glob("*/*.arrow"))


def test_reader_that_starts_again_discards_its_uploads(bucket_url, tmp_path, small_files):
    def read_blocks(options):
        for index in range(6):
            yield RowBlock(pa.record_batch({"id": np.full(64, index + len(options.column_types))}), str)
        if not options.column_types:
            raise ColumnTypesChanged({"id": pa.int64()})

    result = write_input(parse_location(bucket_url), BlockInput(read_blocks), WriteOptions())
    assert read_ids(bucket_url) == np.repeat(range(1, 7), 64).tolist()
    assert len(list_keys(bucket_url)) == len(result.splits["train"].entry.files) + 1


def test_failed_write_leaves_no_objects(bucket_url, small_files):
    with pytest.raises(ZeroDivisionError):
        fl.write(bucket_url, iter_rows_with_action(create_rows(0, 100), lambda: 1 / 0))
    assert list_keys(bucket_url) == []


def test_unsuitable_destination_is_refused(bucket_url, minio, proxy):
    (parse_location(bucket_url) / "other/notes.txt").write_bytes(b"notes")
    fl.write(f"{bucket_url}/lost", create_rows(0, 2))
    parse_location(bucket_url).delete_objects(["lost/manifest.json"])
    keys = list_keys(bucket_url)
    proxy.choose_fault = lambda request: "ignore_condition" if request.method == "PUT" else None
    for url, options, error_type, message in (
        (f"{bucket_url}/other", None, FileExistsError, "neither a store nor an empty prefix"),
        (f"{bucket_url}/lost", None, ValueError, "manifest.json is missing"),
        (f"{bucket_url}/new", proxy.storage_options, OSError, "ignores If-Match or If-None-Match"),
        ("s3://missing/x", None, BucketNotFoundError, "bucket of s3://missing/x"),
        ("s3://public/x", {"anon": True}, PermissionError, "denied"),
        (f"{minio.endpoint}/public/x", None, ValueError, "read-only"),
    ):
        with pytest.raises(error_type, match=message):
            fl.write(url, create_rows(0, 2), mode="append", storage_options=options)
    assert list_keys(bucket_url) == keys


def test_credentials_are_not_stored(bucket_url, minio, tmp_path):
    url = bucket_url.replace("//", f"//{minio.storage_options['access_key_id']}:{SECRET_KEY}@")
    store = fl.write(url, create_rows(0, 2))
    minio.download_directory(bucket_url, tmp_path)
    contents = [pickle.dumps(store), *(path.read_bytes() for path in tmp_path.iterdir())]
    assert not any(SECRET_KEY.encode() in content for content in contents)


@pytest.mark.parametrize(
    ("other_arguments", "arguments", "expected"),
    [
        ({"mode": "append"}, {"mode": "append"}, [0, 1, 2]),
        ({"mode": "overwrite"}, {"mode": "append"}, [1, 2]),
        ({"split": "test"}, {"mode": "append"}, [0, 2]),
        ({"split": "test"}, {"split": "test"}, FileExistsError),
        ({"mode": "overwrite", "schema": {"id": "float32"}}, {"mode": "append"}, CommitConflictError),
    ],
)
def test_concurrent_writers_both_commit_or_one_fails(bucket_url, other_arguments, arguments, expected):
    fl.write(bucket_url, create_rows(0, 1))
    rows = iter_rows_with_action(create_rows(2, 3), lambda: fl.write(bucket_url, create_rows(1, 2), **other_arguments))
    if isinstance(expected, list):
        fl.write(bucket_url, rows, **arguments)
        assert read_ids(bucket_url, "train") == expected
    else:
        with pytest.raises(expected):
            fl.write(bucket_url, rows, **arguments)
        assert len(list_keys(bucket_url)) == 3
    assert 1 in read_ids(bucket_url, other_arguments.get("split", "train"))


@pytest.mark.parametrize("write_count", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_racing_appends_and_compactions_lose_nothing(bucket_url, minio, monkeypatch, write_count):
    monkeypatch.setattr(file_list, "MAX_INLINE_FILES", 2)

    def append_row(index):
        fl.write(bucket_url, create_rows(index, index + 1), mode="append")
        if index % 4 == 3:
            with contextlib.suppress(CommitConflictError):  # with another compaction
                compact_url(bucket_url, retention_hours=1)

    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        list(executor.map(append_row, range(write_count)))
    assert sorted(read_ids(bucket_url)) == list(range(write_count))
    assert_copy_is_intact(minio, bucket_url)
    assert compact_url(bucket_url).unlisted_names == [] and len(list_keys(bucket_url)) <= 4


@pytest.mark.parametrize("has_later_commit", [False, True])
def test_lost_reply_to_a_commit_is_not_a_failure(bucket_url, proxy, has_later_commit):
    fl.write(bucket_url, create_rows(0, 1))

    def choose_fault(request):
        put_count = sum(map(is_manifest_put, proxy.requests)) if is_manifest_put(request) else 0
        if put_count == 2 and has_later_commit:
            fl.write(bucket_url, create_rows(2, 3), mode="append")
            compact_url(bucket_url)
        return "lost_reply" if put_count == 1 else None

    proxy.choose_fault = choose_fault
    fl.write(bucket_url, create_rows(1, 2), mode="append", storage_options=proxy.storage_options)
    assert read_ids(bucket_url) == [0, 1, 2][: 2 + has_later_commit]


def test_commit_without_any_reply_keeps_its_files(bucket_url, proxy):
    def choose_fault(request):
        return (
            "lost_reply" if is_manifest_put(request) else "reset" if any(map(is_manifest_put, proxy.requests)) else None
        )

    proxy.choose_fault = choose_fault
    with pytest.raises(ConnectionError, match="got no reply; check the store"):
        fl.write(bucket_url, create_rows(0, 2), storage_options=proxy.storage_options | {"max_retries": 1})
    assert compact_url(bucket_url).unlisted_names == []
    assert read_ids(bucket_url) == [0, 1]


@pytest.mark.parametrize("write_count", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_writes_survive_network_faults(bucket_url, proxy, small_files, write_count):
    proxy.inject_random_faults(0.2, seed=1, faults=(*FAULTS, "lost_reply"))
    options = proxy.storage_options | {"timeout": 0.05 if write_count == 2 else 0.2, "max_retries": 30}
    for index in range(write_count):
        fl.write(bucket_url, create_rows(index * 50, index * 50 + 50), mode="append", storage_options=options)
    assert read_ids(bucket_url) == list(range(write_count * 50))
    assert any(request.fault for request in proxy.requests)


def test_compaction_keeps_the_files_of_readers_for_the_retention_period(bucket_url, tmp_path):
    fl.write(bucket_url, create_rows(100, 103))
    overwritten_snapshot = fl.open(bucket_url, cache_dir=tmp_path)
    for index in range(3):
        fl.write(bucket_url, create_rows(index, index + 1), mode="append" if index else "overwrite")
    result = compact_url(bucket_url, retention_hours=1)
    assert len(result.retained_names) == 4 and len(result.manifest.splits["train"].files) == 1
    assert compact_url(bucket_url, retention_hours=1).retained_names == result.retained_names
    assert [int(sample["id"]) for sample in overwritten_snapshot] == [100, 101, 102]

    time.sleep(1.1)  # modification times have whole seconds
    fl.write(bucket_url, create_rows(3, 4), mode="append")
    result = compact_url(bucket_url, retention_hours=1e-6)
    assert len(result.retained_names) == 2 and len(result.manifest.merged) == 2 and not result.manifest.overwritten
    assert read_ids(bucket_url) == [0, 1, 2, 3]


def test_compaction_spares_a_live_writer_and_unknown_files(bucket_url, small_files):
    fl.write(bucket_url, create_rows(0, 1))
    (parse_location(bucket_url) / "train-00009-0123abcd.arrow").write_bytes(b"rows of a newer manifest")
    fl.write(bucket_url, iter_rows_with_action(create_rows(1, 200), lambda: compact_url(bucket_url)), mode="append")
    assert read_ids(bucket_url) == list(range(200))
    assert compact_url(bucket_url).unlisted_names == ["train-00009-0123abcd.arrow"]


@pytest.mark.parametrize("is_put_pending", [False, True])
def test_writer_that_is_presumed_dead_cannot_commit(bucket_url, proxy, monkeypatch, is_put_pending):
    fl.write(bucket_url, create_rows(0, 1))
    is_compacted = threading.Event()

    def choose_fault(request):
        if not is_compacted.is_set() and (is_manifest_put(request) if is_put_pending else "aborted" in request.path):
            is_compacted.set()
            (writer_record,) = commit_records.list_records(parse_location(bucket_url))
            monkeypatch.setattr(type(writer_record), "is_abandoned", lambda record, *_: record == writer_record)
            compact_url(bucket_url)

    proxy.choose_fault = choose_fault
    with pytest.raises(CommitConflictError, match="presumed this writer dead"):
        fl.write(bucket_url, create_rows(1, 2), mode="append", storage_options=proxy.storage_options)
    assert read_ids(bucket_url) == [0] and len(list_keys(bucket_url)) == 2


def append_until_killed(url, storage_options, first_id, log_path):
    blocks.BLOCK_BYTES = transaction.FILE_BYTES = 256
    for start in range(first_id, first_id + 10**6, 50):
        fl.write(url, create_rows(start, start + 50), mode="append", storage_options=storage_options)
        Path(f"{log_path}-{start}").touch()
        if start % 100:
            compact_remote_store(parse_location(url, storage_options), 0)


def fork_writers(connection):
    """Each writer is a fork of this process, which has imported the modules once and never sends a request."""
    while arguments := connection.recv():
        if (pid := os.fork()) == 0:
            try:
                connection.send(os.getpid())
                connection.recv()
                append_until_killed(*arguments)
            finally:
                traceback.print_exc()
                os._exit(1)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


@pytest.mark.parametrize("kill_count", [2, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
def test_killed_writers_lose_no_commit_and_expose_no_partial_one(bucket_url, minio, proxy, tmp_path, kill_count):
    generator, context = random.Random(0), get_forkserver_context()
    connection, child_connection = context.Pipe()
    context.Process(target=fork_writers, args=(child_connection,), daemon=True).start()
    fl.write(bucket_url, create_rows(0, 50))
    for kill_index in range(1, kill_count + 1):
        connection.send((bucket_url, proxy.storage_options, kill_index * 10**6, tmp_path / "committed"))
        live_pids, last_request_number = [connection.recv()], generator.randrange(1, 50)

        def kill_writer(request, live_pids=live_pids, last_request_number=last_request_number):
            with contextlib.suppress(IndexError):
                if proxy.request_count >= last_request_number:
                    os.kill(live_pids.pop(), signal.SIGKILL)
                    return generator.choice([None, "reset"])  # the request does or does not reach the server

        proxy.reset_counters()
        proxy.choose_fault = kill_writer
        connection.send("start")
        assert connection.recv() == -signal.SIGKILL
        ids = np.array(read_ids(bucket_url)).reshape(-1, 50)
        assert (ids == ids[:, :1] + np.arange(50)).all() and (np.diff(ids[:, 0]) > 0).all()
        assert {int(path.name.split("-")[1]) for path in tmp_path.glob("committed-*")} <= set(ids[:, 0].tolist())
    connection.send(None)
    assert_copy_is_intact(minio, bucket_url)
    manifest = compact_url(bucket_url).manifest
    assert set(list_keys(bucket_url)) == {"manifest.json", *manifest.get_file_names()}

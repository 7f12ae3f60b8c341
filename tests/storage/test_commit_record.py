"""The commit protocol, with a crash, an error or another writer at each file system call."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import time

import filelock
import pytest

import feedline as fl
from feedline.storage import commit_record, file_list, transaction
from feedline.storage.commit_record import CommitConflictError
from feedline.storage.compact import compact_store
from tests.storage.helpers import read_ids
from tests.support.helpers import wait_until

FORK_CONTEXT = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True, params=["inline", pytest.param("paged", marks=pytest.mark.slow)])
def configure_pages(request, monkeypatch, skip_fsync):
    if request.param == "paged":
        monkeypatch.setattr(file_list, "MAX_INLINE_FILES", 1)


@pytest.fixture
def disable_lock(monkeypatch):
    monkeypatch.setattr(filelock.FileLock, "acquire", lambda lock: open(lock.lock_file, "a").close())
    monkeypatch.setattr(filelock.FileLock, "release", lambda lock, force=False: None)


def write_id(directory, value, mode="append"):
    return fl.write(directory, [{"id": value}], mode=mode)


def read_committed_ids(directory):
    return read_ids(fl.open(directory)) if (directory / "manifest.json").exists() else []


def assert_store_is_usable(directory, expected_ids):
    if expected_ids:
        fl.open(directory).verify()
    store = write_id(directory, -1).compact()
    store.verify()
    assert read_ids(store) == [*expected_ids, -1]
    assert sorted(path.suffix for path in directory.glob("[!.]*")) == [".arrow", ".json"]
    assert len(list(directory.glob(".*.lease"))) == 1


@contextlib.contextmanager
def inject_at_step(step, action):
    """Call `action` at `step`, counting before and after each call. Yield a list that is empty if it never ran."""
    steps, triggered_steps = itertools.count(), []

    def run_step():
        if next(steps) == step:
            triggered_steps.append(step)
            action()

    def wrap_function(function):
        def call_function(*args, **kwargs):
            run_step()
            result = function(*args, **kwargs)
            run_step()
            return result

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink"):
            patch.setattr(os, name, wrap_function(getattr(os, name)))
        yield triggered_steps


@pytest.mark.parametrize(
    ("operation", "ids_after"), [("create", [2]), ("append", [0, 1, 2]), ("overwrite", [2]), ("compact", [0, 1])]
)
def test_writer_killed_at_each_step_leaves_a_usable_store(tmp_path, operation, ids_after):
    def run_writer(directory, step):
        with inject_at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            compact_store(directory) if operation == "compact" else write_id(directory, 2, operation)

    ids_before = [] if operation == "create" else [0, 1]
    for step in itertools.count(0, 2):  # the state after one call is the state before the next
        directory = tmp_path / str(step)
        for value in ids_before:
            write_id(directory, value)
        writer = FORK_CONTEXT.Process(target=run_writer, args=(directory, step))
        writer.start()
        writer.join()
        ids = read_committed_ids(directory)
        assert ids in (ids_before, ids_after)
        assert_store_is_usable(directory, ids)
        if writer.exitcode != -signal.SIGKILL:
            break
    assert writer.exitcode == 0 and ids == ids_after and step > 10


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_error_at_each_step_tells_whether_the_write_committed(tmp_path, error_type):
    def raise_error():
        raise error_type(errno.EIO, "injected")

    outcomes = set()
    for step in itertools.count():
        directory = tmp_path / str(step)
        write_id(directory, 0)
        with inject_at_step(step, raise_error) as triggered_steps:
            try:
                write_id(directory, 1)
                is_committed = True
            except error_type as error:
                is_committed = getattr(error, "committed", False)
                assert not (is_committed and error_type is OSError)
        if not triggered_steps:
            break
        outcomes.add(is_committed)
        assert_store_is_usable(directory, [0, 1] if is_committed else [0])
    assert outcomes == {False, True}


@pytest.mark.parametrize("is_other_host", [False, True])
@pytest.mark.usefixtures("disable_lock")
def test_second_writer_at_each_step_loses_no_committed_rows(tmp_path, monkeypatch, is_other_host):
    def append_and_compact():
        with monkeypatch.context() as patch:
            if is_other_host:
                patch.setattr(commit_record, "_get_host_id", lambda: "0" * 8)
            write_id(directory, 2).compact()

    outcomes = set()
    for step in itertools.count():
        directory, expected_ids = tmp_path / str(step), (0, 2)
        write_id(directory, 0)
        with inject_at_step(step, append_and_compact) as triggered_steps, contextlib.suppress(CommitConflictError):
            assert read_ids(write_id(directory, 1)) == [0, 1]
            expected_ids = (0, 1, 2)
        if not triggered_steps:
            break
        outcomes.add(expected_ids)
        assert_store_is_usable(directory, expected_ids)
    assert len(outcomes) == 2


@pytest.mark.usefixtures("disable_lock")
def test_processes_without_a_lock_commit_each_row_once(tmp_path):
    def append_with_retries(first_id):
        for value in range(first_id, first_id + 10):
            while True:
                with contextlib.suppress(CommitConflictError):
                    write_id(tmp_path, value)
                    break

    writers = [FORK_CONTEXT.Process(target=append_with_retries, args=(first_id,)) for first_id in (0, 10, 20)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    ids = read_committed_ids(tmp_path)
    assert sorted(ids) == list(range(30))
    assert_store_is_usable(tmp_path, ids)


@pytest.mark.usefixtures("disable_lock")
@pytest.mark.parametrize("is_idle", [False, True])
def test_files_of_another_host_are_deleted_only_after_the_timeout(tmp_path, monkeypatch, is_idle):
    base_manifest = compact_store(write_id(tmp_path, 0).source.directory)
    with transaction.open_transaction(tmp_path) as other_transaction:
        staged_file = other_transaction.stage_file(base_manifest.splits["train"].field)
        if is_idle:
            for path in tmp_path.glob("*/*.uncommitted"):
                os.utime(path, (0, time.time() - commit_record.ABANDONED_AFTER_SECONDS - 1))
        monkeypatch.setattr(commit_record, "_get_host_id", lambda: "0" * 8)
        compact_store(tmp_path)
        assert staged_file.path.exists() != is_idle
        with pytest.raises(CommitConflictError) if is_idle else contextlib.nullcontext():
            other_transaction.commit_manifest(base_manifest)


def test_files_of_a_killed_version_2_writer_are_deleted(tmp_path):
    write_id(tmp_path, 0)
    for label in ("pending", "1"):
        (tmp_path / f"0123abcd-{commit_record._get_host_id()}-{os.getpid()}.{label}.uncommitted").touch()
    (tmp_path / "train-00001-0123abcd.arrow").touch()
    assert_store_is_usable(tmp_path, [0])


def test_copy_made_during_a_commit_keeps_its_committed_files(tmp_path):
    def generate_samples():
        shutil.copytree(tmp_path / "store", tmp_path / "copy")
        yield {"id": 0}

    fl.write(tmp_path / "store", generate_samples())
    assert_store_is_usable(shutil.copytree(tmp_path / "store", tmp_path / "copy", dirs_exist_ok=True), [0])


def test_writer_waiting_behind_a_failing_first_writer_succeeds(tmp_path):
    directory = tmp_path / "parent" / "store"

    def generate_samples_and_fail():
        yield {"id": 0}
        time.sleep(0.3)
        raise KeyError

    def write_and_fail():
        with contextlib.suppress(KeyError):
            fl.write(directory, generate_samples_and_fail())

    writer = FORK_CONTEXT.Process(target=write_and_fail)
    writer.start()
    wait_until(lambda: list(directory.glob("*.uncommitted")) or not writer.is_alive())
    assert read_ids(write_id(directory, 1, "create")) == [1]
    writer.join()
    assert writer.exitcode == 0


def test_splits_with_the_same_label_get_different_files(tmp_path):
    field = write_id(tmp_path, 0).schema
    with transaction.open_transaction(tmp_path) as writer:
        files = [writer.finalize_file(writer.stage_file(field), split, 0) for split in ("a b", "a.b")]
    assert files[0].name != files[1].name and len(list(tmp_path.glob("*.arrow"))) == 1


def test_append_to_a_truncated_file_fails_before_the_commit(tmp_path):
    write_id(tmp_path, 0)
    os.truncate(next(tmp_path.glob("*.arrow")), 10)
    with pytest.raises(ValueError, match="is truncated") as error_info:
        write_id(tmp_path, 1)
    assert not hasattr(error_info.value, "committed")
    assert read_ids(write_id(tmp_path, 2, "overwrite").compact()) == [2]

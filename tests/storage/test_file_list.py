"""Stores with so many files that the manifest lists them in pages."""

import dataclasses
import functools
import os
import pickle
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.storage import file_list
from feedline.storage.compact import compact_store
from feedline.storage.file_list import CorruptDataError, DataFile, encode_block_rows, format_file_name
from feedline.storage.manifest import BACKUP_NAME, Manifest, SplitEntry
from feedline.storage.schema import TextField
from feedline.storage.successor import create_successor
from tests.storage.helpers import read_ids

pytestmark = pytest.mark.usefixtures("skip_fsync")


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(file_list, "MAX_INLINE_FILES", 2)


def append_ids(directory, values, mode="append"):
    return [fl.write(directory, [{"id": value}], mode=mode) for value in values]


class MemoryStore:
    """Commits entries of files that do not exist."""

    def __init__(self):
        self.content, self.pages, self.files, self.requests = None, {}, [], []

    def read_bytes(self, name, offset, byte_count):
        self.requests.append(name)
        return self.pages[name][offset : offset + byte_count]

    def read_manifest(self):
        return self.content and Manifest.parse(self.content, self.read_bytes, "memory://store")

    def append_files(self, file_count):
        base, transaction_id = self.read_manifest(), f"{len(self.files):08x}"
        files = [
            DataFile(format_file_name("a", number, transaction_id), 3, 9, "0", block_rows=encode_block_rows([1, 2]))
            for number in range(file_count)
        ]
        entry = (base.splits["a"] if base else SplitEntry(TextField())).append_files(files, TextField())
        manifest, pages = create_successor(base, {"a": entry}, transaction_id, self.pages.__contains__, self.read_bytes)
        self.content, self.pages, self.files = manifest.serialize_to_bytes(), self.pages | pages, self.files + files


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([1, 1, 2, 5, 40]), min_size=1, max_size=20))
def test_paged_list_equals_the_appended_files(file_counts):
    store = MemoryStore()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_list, "MAX_INLINE_FILES", 3)
        patch.setattr(file_list, "MAX_PAGE_FILES", 16)
        for file_count in file_counts:
            store.append_files(file_count)
    store.requests.clear()
    files, count = store.read_manifest().splits["a"].files, len(store.files)
    assert (len(files), files[0], files.row_count, files.byte_count) == (count, store.files[0], 3 * count, 9 * count)
    assert not store.requests
    assert list(files) == store.files and list(files[1:-1]) == store.files[1:-1] and files[-1] == store.files[-1]
    assert files.blocks.row_offsets.tolist() == [row for row in range(3 * count + 1) if row % 3 != 2]
    assert sorted(store.requests) == sorted(page.name for page in files.pages)
    assert all(page.file_count <= 16 for page in files.pages)


def test_manifest_and_rewritten_entries_grow_only_logarithmically(small_pages):
    store = MemoryStore()
    for _ in range(128):
        store.append_files(2)
        assert len(store.read_manifest().splits["a"].files.items) <= 10
    assert len(store.requests) < 128


def test_block_rows_that_do_not_match_the_row_count_are_rejected():
    store = MemoryStore()
    store.append_files(2)
    files = file_list.FileList((store.files[0], dataclasses.replace(store.files[1], rows=4)))
    with pytest.raises(CorruptDataError, match=f"{store.files[1].name} has block_rows"):
        _ = files.blocks


def test_open_and_append_visit_no_paged_file(tmp_path, monkeypatch, small_pages):
    append_ids(tmp_path, range(5))
    files, visited_paths = Manifest.read_from(tmp_path).splits["train"].files, set()
    paged_names = {file.name for file in files[1:]}

    def record_path(function, path, *args, **kwargs):
        visited_paths.add((function.__name__, os.path.basename(path)))
        return function(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        for function in (os.stat, os.listdir, os.scandir):
            patch.setattr(os, function.__name__, functools.partial(record_path, function))
        assert len(append_ids(tmp_path, [5])[0]) == len(fl.open(tmp_path)) == 6
    assert visited_paths.isdisjoint({("listdir", tmp_path.name), ("scandir", tmp_path.name)})
    assert ("stat", files[0].name) in visited_paths and visited_paths.isdisjoint(("stat", name) for name in paged_names)


def test_snapshots_survive_the_deletion_of_their_pages(tmp_path, small_pages):
    stores = append_ids(tmp_path, range(6))
    pickled_store = pickle.dumps(stores[3])
    manifest = compact_store(tmp_path)
    assert {path.name for path in tmp_path.glob("train-*")} == manifest.get_file_names() and len(manifest.merged) == 6
    assert list(map(read_ids, stores)) == [list(range(count)) for count in range(1, 7)]
    assert read_ids(pickle.loads(pickled_store)) == [0, 1, 2, 3]


def test_pages_of_an_overwritten_split_last_as_long_as_its_readers(tmp_path, small_pages):
    store = append_ids(tmp_path, range(5))[-1]
    append_ids(tmp_path, [9], "overwrite")[0].compact()
    assert read_ids(store) == list(range(5))
    del store
    assert compact_store(tmp_path).get_file_names() == {path.name for path in tmp_path.glob("train-*")}
    append_ids(tmp_path, [10])[0].verify()
    assert not Manifest.read_from(tmp_path).overwritten


@pytest.mark.parametrize("names", [["manifest.json"], ["manifest.json", BACKUP_NAME]], ids=len)
def test_older_manifest_of_a_paged_store_is_refused(tmp_path, small_pages, names):
    append_ids(tmp_path / "store", range(4))
    shutil.copytree(tmp_path / "store", tmp_path / "copy")
    append_ids(tmp_path / "store", [4])
    for name in names:
        shutil.copy2(tmp_path / "copy" / name, tmp_path / "store")
    with pytest.raises(ValueError, match="is outdated"):
        append_ids(tmp_path / "store", [5])
    assert read_ids(append_ids(tmp_path / "copy", [5])[0]) == [0, 1, 2, 3, 5]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_damaged_page_is_named_and_nothing_is_deleted(tmp_path, small_pages, is_deleted):
    append_ids(tmp_path, range(3))
    (path,) = tmp_path.glob("*.page")
    path.unlink() if is_deleted else path.write_bytes(path.read_bytes()[::-1])
    for operation in (lambda: fl.open(tmp_path)[0], lambda: compact_store(tmp_path)):
        with pytest.raises((ValueError, OSError), match=f"{path.name} is (missing|corrupt)"):
            operation()
    assert len(list(tmp_path.glob("*.arrow"))) == 3

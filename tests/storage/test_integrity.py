"""A manifest that was edited, deleted or replaced by an older copy."""

import functools
import json
import os
import shutil

import pytest

import feedline as fl
from feedline.cli.maintenance import run_verify
from feedline.storage.compact import compact_store
from feedline.storage.integrity import compute_checksum
from feedline.storage.manifest import BACKUP_NAME, extend_fingerprint
from tests.storage.helpers import create_samples, read_directory, read_ids


def write_ids(directory, start, stop, mode="append", split="train"):
    return fl.write(directory, create_samples(start, stop), mode=mode, split=split)


def edit_manifest(directory, modify):
    data = json.loads((directory / "manifest.json").read_text())
    modify(data)
    (directory / "manifest.json").write_text(json.dumps(data))


def compute_fingerprint(files):
    return functools.reduce(extend_fingerprint, (file["xxh3_128"] for file in files), "")


def convert_to_version_1(directory):
    def remove_new_keys(data):
        for key in ("checksum", "generation", "overwritten", "merged", "unlisted"):
            del data[key]
        for split in data["splits"]:
            data.update(version=1, schema=split.pop("schema"))
            is_compacted = split["content"] != compute_fingerprint(split["files"])
            split["files"] = [
                {key: file[key] for key in ("name", "rows", "bytes")}
                | {"xxh3_128": compute_checksum(directory / file["name"])}
                for file in split["files"]
            ]
            if not is_compacted:
                split["content"] = compute_fingerprint(split["files"])

    edit_manifest(directory, remove_new_keys)
    for path in directory.glob(".*"):
        path.unlink()


def assert_refused(directory, message):
    files_before = {".lock": b""} | read_directory(directory)
    for operation in (
        lambda: fl.open(directory).verify(),
        lambda: run_verify(str(directory), {}),
        lambda: write_ids(directory, 0, 1),
        lambda: write_ids(directory, 0, 1, "overwrite"),
        lambda: compact_store(directory),
    ):
        with pytest.raises(ValueError, match=message):
            operation()
    assert {".lock": b""} | read_directory(directory) == files_before


@pytest.mark.parametrize("keeps_checksum", [True, False])
@pytest.mark.parametrize("lost_index", [0, 1, 2, "split"])
def test_lost_entry_is_refused_until_the_backup_is_restored(tmp_path, lost_index, keeps_checksum):
    for start in (0, 2, 4):
        write_ids(tmp_path, start, start + 2)
    write_ids(tmp_path, 6, 7, split="test")

    def remove_entry(data):
        data["splits"].pop() if lost_index == "split" else data["splits"][0]["files"].pop(lost_index)
        if not keeps_checksum:
            del data["checksum"]

    edit_manifest(tmp_path, remove_entry)
    assert_refused(tmp_path, f"copy .*{BACKUP_NAME}")
    shutil.copy(tmp_path / BACKUP_NAME, tmp_path / "manifest.json")
    assert read_ids(write_ids(tmp_path, 6, 7).compact()) == list(range(7))


@pytest.mark.parametrize("content", [None, b"", b"{}"])
def test_deleted_or_empty_manifest_is_refused(tmp_path, content):
    write_ids(tmp_path, 0, 2)
    (tmp_path / "notes.txt").write_text("unrelated")
    (tmp_path / "manifest.json").unlink()
    if content is not None:
        (tmp_path / "manifest.json").write_bytes(content)
    assert_refused(tmp_path, f"copy .*{BACKUP_NAME}")


@pytest.mark.parametrize("is_version_1", [False, True])
@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("options", [{}, {"mode": "overwrite"}, {"split": "test"}], ids=str)
def test_older_manifest_is_refused(tmp_path, options, is_compacted, is_version_1):
    write_ids(tmp_path, 0, 2)
    if is_version_1:
        convert_to_version_1(tmp_path)
    old_content = (tmp_path / "manifest.json").read_bytes()
    write_ids(tmp_path, 2, 4, **options)
    if is_compacted:
        compact_store(tmp_path)
    (tmp_path / "manifest.json").write_bytes(old_content)
    assert_refused(tmp_path, "is outdated .* not listed: t.*arrow; to restore .* or move those files")


@pytest.mark.parametrize(
    ("lost_index", "is_compacted"), [(0, False), (1, False), (2, False), (slice(None), False), (0, True), (1, True)]
)
def test_lost_entry_of_version_1_is_refused(tmp_path, lost_index, is_compacted):
    write_ids(tmp_path, 8, 9)
    write_ids(tmp_path, 9, 10)
    if is_compacted:
        compact_store(tmp_path)
    else:
        write_ids(tmp_path, 0, 1, "overwrite")
    write_ids(tmp_path, 1, 2)
    write_ids(tmp_path, 2, 3)
    convert_to_version_1(tmp_path)
    edit_manifest(tmp_path, lambda data: data["splits"][0]["files"].__delitem__(lost_index))
    assert_refused(tmp_path, "has lost entries.*from a backup")


def test_unlisted_files_of_version_1_are_reported_and_kept(tmp_path):
    for start in (10, 11, 12):
        write_ids(tmp_path, start, start + 1)
    leftover_names = sorted(path.name for path in tmp_path.glob("*.arrow"))
    write_ids(tmp_path, 0, 1, "overwrite")
    convert_to_version_1(tmp_path)
    (tmp_path / "0123456789abcdef.uncommitted").touch()
    assert run_verify(str(tmp_path), {})["unlisted"] == leftover_names
    store = write_ids(tmp_path, 1, 2).compact()
    store.verify()
    assert read_ids(store) == [0, 1] and not list(tmp_path.glob("*.uncommitted"))
    assert run_verify(str(tmp_path), {})["unlisted"] == leftover_names


def test_copied_store_needs_no_hidden_files(tmp_path):
    write_ids(tmp_path / "store", 5, 6)
    write_ids(tmp_path / "store", 0, 2, "overwrite")
    directory = shutil.copytree(tmp_path / "store", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    names = os.listdir(directory)
    fl.open(directory).verify()
    assert os.listdir(directory) == names  # reading needs no write access
    assert read_ids(write_ids(directory, 2, 3).compact()) == [0, 1, 2] and len(list(directory.glob("*.arrow"))) == 1

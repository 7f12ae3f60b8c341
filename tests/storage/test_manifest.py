"""Manifest validation and format compatibility."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.sources.fingerprints import compute_digest
from feedline.storage.manifest import extend_fingerprint
from tests.storage.helpers import create_samples, read_ids
from tests.support.helpers import assert_same

VERSION_1_DIRECTORY = Path(__file__).with_name("version-1")


@pytest.mark.parametrize(
    ("modify_manifest", "message"),
    [
        (lambda data: data.update(version=4), "format version 4.*upgrade"),
        (lambda data: data["splits"][0]["files"][0].update(name="../train-00000-00000000.arrow"), "inside the store"),
        (lambda data: data["splits"][0]["files"][0].update(name="/train-00000-00000000.arrow"), "inside the store"),
        (lambda data: data["splits"][0]["files"][0].update(rows=10**6), "schema and row count"),
        (lambda data: data["splits"][0]["schema"]["fields"][1][1].update(shape=[10**6]), "schema and row count"),
        (lambda data: data["splits"][0].pop("schema"), "missing key 'schema'"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, modify_manifest, message):
    fl.write(tmp_path, create_samples(0, 2))
    data = json.loads((tmp_path / "manifest.json").read_text())
    modify_manifest(data)
    del data["checksum"]
    (tmp_path / "manifest.json").write_text(json.dumps(data))
    with pytest.raises(ValueError, match=message):
        fl.open(tmp_path)[0]


def test_manifest_with_bom_and_crlf_opens(tmp_path):
    fl.write(tmp_path, create_samples(0, 2))
    path = tmp_path / "manifest.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n"
    )
    assert read_ids(fl.open(tmp_path)) == [0, 1]
    assert read_ids(fl.write(tmp_path, create_samples(2, 3), mode="append").compact()) == [0, 1, 2]


@settings(max_examples=30, derandomize=True)
@given(st.text(), st.text())
def test_extend_fingerprint_equals_compute_digest(fingerprint, checksum):
    assert extend_fingerprint(fingerprint, checksum) == compute_digest(fingerprint, checksum)


def create_version_1_sample(index):
    return {
        "id": index,
        "image": torch.full((2, 3), index, dtype=torch.bfloat16),
        "flags": torch.tensor([True, False]),
        "wave": torch.full((index,), 1j),
        "mask": torch.ones(index + 1, 3 - index, dtype=torch.uint8),
        "pair": ("é" * index, b"\0"),
        "boxes": [{"name": "cat", "score": 0.5}] * index,
        "note": {"text": "seen"} if index else None,
        "nothing": None,
    }


def test_version_1_store_opens():
    store = fl.open(VERSION_1_DIRECTORY)
    store.verify()
    assert_same(list(store.splits["train"]), [create_version_1_sample(index) for index in (0, 1, 2, 1)])
    assert_same(list(store.splits["test"]), [create_version_1_sample(2)])

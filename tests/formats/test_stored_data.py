"""Stores, encoded trees and saved objects of any format version load completely."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.storage.block_index import read_block_index, read_chunks
from feedline.storage.file_list import LocalReader
from feedline.storage.manifest import Manifest
from tests.formats import values
from tests.formats.formatting import format_value


def parametrize_paths(pattern):
    """Parametrize a test over the matches of `pattern` in every `version-*` and `stores-*` directory."""
    paths = sorted(Path(__file__).parent.glob(f"*-[0-9]*/{pattern}"))
    assert paths, f"no fixture matches {pattern!r}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def load_expected_samples(store_path):
    return torch.load(store_path.parents[1] / "store-samples.pt", weights_only=True)[store_path.name]


def verify_and_read_splits(store_path):
    samples = {}
    for split, store in fl.open(store_path, split="train").splits.items():
        store.verify()
        samples[split] = [format_value(store[index]) for index in range(len(store))]
    return samples


@parametrize_paths("stores/*")
def test_store_verifies_and_reads_all_samples(path):
    assert verify_and_read_splits(path) == load_expected_samples(path)


@parametrize_paths("stores/*")
def test_store_supports_append_and_compact(path, tmp_path):
    copy_path = shutil.copytree(path, tmp_path / "store")
    expected = load_expected_samples(path)
    test_indices = [index for split, _, indices in values.STORE_WRITES if split == "test" for index in indices]
    expected["train"] += expected["test"]

    store = fl.write(copy_path, map(values.STORE_SAMPLE_FACTORIES[path.name], test_indices), mode="append")
    assert verify_and_read_splits(copy_path) == expected
    store.compact()
    assert verify_and_read_splits(copy_path) == expected


@parametrize_paths("stores/*")
def test_store_keeps_the_fingerprint_that_loader_states_record(path):
    for split in json.loads((path / "manifest.json").read_text())["splits"]:
        assert fl.open(path, split=split["name"]).source.get_fingerprint() == split["content"]


@parametrize_paths("paged")
def test_store_with_pages_blocks_and_compression_is_read_by_byte_range(path):
    expected = list(map(values.create_paged_sample, range(values.PAGED_ROW_COUNT)))
    store, entry, read_bytes = fl.open(path), Manifest.read_from(path).splits["train"], LocalReader(path)
    store.verify()
    assert fl.to_list(list(store)) == expected and entry.files.pages and entry.files.is_compressed
    assert len(entry.files.blocks.row_offsets) > len(entry.files.row_offsets)
    chunks = [chunk for file in entry.files for chunk in read_chunks(read_bytes, file, entry.field)]
    assert [row for chunk in chunks for row in chunk.to_pylist()] == expected
    indexes = [read_block_index(read_bytes, file) for file in entry.files]
    for name, convert_value in (("tokens", len), ("seconds", float)):
        lengths = [length for index in indexes for length in index.read_lengths(read_bytes, [name])]
        assert lengths == [convert_value(sample[name]) for sample in expected]


@parametrize_paths("tables")
def test_store_keeps_units_class_names_and_split_schemas(path):
    train, test = fl.open(path).splits.values()
    train.verify()
    assert (train[0], test[0]) == ({"time": 1500, "pet": 1}, {"time": 1500, "pet": None})
    assert (train.schema["time"].unit, train.schema["pet"].class_names) == ("timestamp[ms, UTC]", ["dog", "cat"])


@parametrize_paths("trees/*.bin")
def test_encoded_tree_decodes(path):
    assert format_value(fl.decode(path.read_bytes())) == format_value(values.create_trees()[path.stem])


@parametrize_paths("objects/*.pt")
def test_saved_object_loads(path):
    assert format_value(torch.load(path, weights_only=True)) == format_value(values.create_objects()[path.stem])

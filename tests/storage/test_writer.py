"""Round trips, write modes and resource limits of `write`."""

import shutil
import tempfile

import numpy as np
import polars
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.storage import blocks, transaction
from tests.storage.helpers import collate_per_sample, create_multi_field_sample, create_samples, read_ids
from tests.support import strategies
from tests.support.datasets import FunctionDataset
from tests.support.helpers import assert_same, run_python


def to_stored_form(value):
    """Return `value` as a store reads it back, with arrays and lists of numbers converted to tensors."""
    if isinstance(value, dict):
        return {key: to_stored_form(child) for key, child in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], (int, float)):
        return torch.from_numpy(np.array(value))
    if isinstance(value, (list, tuple)):
        return type(value)(map(to_stored_form, value))
    return torch.from_numpy(np.array(value)) if isinstance(value, (np.ndarray, np.generic)) else value


def flatten_if_empty(leaf):
    """An empty array of one axis is read with the inner axes of the field's other values."""
    return leaf.flatten() if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (0,) else leaf


def make_nullable(structures):
    return structures.map(lambda structure: structure | st.none())


SAMPLE_LISTS = strategies.generate_samples(
    strategies.generate_structures(strategies.fixed_shape_leaves | strategies.variable_shape_leaves, make_nullable)
)


@given(SAMPLE_LISTS, st.sampled_from([1, 1000, 1 << 20]), st.sampled_from([1, 1 << 20]), st.data())
def test_arbitrary_samples_round_trip_as_samples_and_batches(samples, chunk_bytes, file_bytes, data):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", chunk_bytes)
        monkeypatch.setattr(transaction, "FILE_BYTES", file_bytes)
        fl.write(directory + "/a", iter(samples))
        store = fl.open(directory + "/a")
        store.verify()
        assert_same(*fl.tree_map(flatten_if_empty, [list(store), list(map(to_stored_form, samples))]))
        indices = data.draw(st.lists(st.integers(-len(samples), len(samples) - 1), min_size=1, max_size=5))
        assert_same(store[indices], collate_per_sample(store, indices))
        copy = fl.write(directory + "/b", store)
        assert copy.schema == store.schema
        assert_same(list(copy), list(store))


def test_source_may_reuse_its_buffers(tmp_path):
    def generate_samples():
        sample = {"array": np.zeros(2), "tensor": torch.zeros(1), "list": [0], "tags": ["a"]}
        for index in range(3):
            sample["array"][0] = sample["tensor"][0] = sample["list"][0] = index
            sample["tags"][0] = str(index)
            yield sample

    expected = [{"array": [index, 0], "tensor": [index], "list": [index], "tags": [str(index)]} for index in range(3)]
    assert fl.to_list(list(fl.write(tmp_path, generate_samples()))) == expected


def test_append_and_overwrite_do_not_change_open_snapshots(tmp_path):
    first = fl.write(tmp_path, create_samples(0, 2), mode="append")
    with pytest.raises(FileExistsError, match="append"):
        fl.write(tmp_path, create_samples(0, 2))
    second = fl.write(tmp_path, create_samples(2, 3), mode="append")
    third = fl.write(tmp_path, second.map(lambda sample: {"id": -sample["id"]}), mode="overwrite")
    assert (read_ids(first), read_ids(second), read_ids(third)) == ([0, 1], [0, 1, 2], [0, -1, -2])
    with pytest.raises(ValueError, match="no samples"):
        fl.write(tmp_path, [], mode="overwrite")
    assert read_ids(fl.open(tmp_path)) == [0, -1, -2]


def test_pyarrow_and_polars_read_data_files(tmp_path):
    extra_fields = {"half": np.ones(2, "f2"), "none": None, "empty": {}}
    fl.write(tmp_path, FunctionDataset(5, lambda index: create_multi_field_sample(index) | extra_fields))
    (path,) = tmp_path.glob("*.arrow")
    table, frame = pa.ipc.open_file(path).read_all(), polars.read_ipc(path)
    table.validate(full=True)
    expected_tokens = [list(range(1, 1 + index)) for index in range(5)]
    assert table["tokens"].to_pylist() == frame["tokens"].to_list() == expected_tokens
    assert frame["x"].to_list()[2] == [2, 2, 2]


def test_parallel_write_preserves_sample_order(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20_000)
    source = FunctionDataset(500, lambda index: {"id": index, "data": bytes(9000 * (index % 50 > 40))})
    assert list(fl.write(tmp_path, source, num_workers=3)) == [source[index] for index in range(500)]


@pytest.mark.slow
def test_write_uses_bounded_memory(tmp_path):
    code = """
        import sys, numpy as np, feedline as fl
        from benchmarks.scale import get_peak_megabytes
        fl.write(sys.argv[1] + "/warmup", [1])
        initial_peak = get_peak_megabytes()
        fl.write(sys.argv[1] + "/large", ({"x": np.ones((28, 28), "u1"), "y": index} for index in range(600_000)))
        print(round(get_peak_megabytes() - initial_peak))
    """
    assert int(run_python(code, tmp_path)) < 256
    shutil.rmtree(tmp_path / "large")


@pytest.mark.slow
@pytest.mark.parametrize("file_bytes", [1 << 30, 1 << 40])
def test_column_larger_than_4_gib_round_trips(tmp_path, monkeypatch, file_bytes):
    monkeypatch.setattr(transaction, "FILE_BYTES", file_bytes)
    source = FunctionDataset(1100, lambda index: np.full(2**20 + index % 2, index, np.int32))
    store = fl.write(tmp_path / "large", source)
    assert store[-1].unique().tolist() == [1099] and store[[0, 1099]].values.unique().tolist() == [0, 1099]
    shutil.rmtree(tmp_path / "large")

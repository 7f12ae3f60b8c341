import datetime
import gc
import os
import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import feedline as fl
from feedline.storage import scratch_directory
from feedline.storage.derived.computed import ComputedSource
from tests.support.helpers import assert_same
from tests.views.helpers import open_columns, read_column, write_splits

NAN = float("nan")


@pytest.mark.parametrize(
    ("values", "fill_value", "expected", "expected_type"),
    [
        (pa.array([1, None], pa.uint8()), 255, [1, 255], "uint8"),
        ([1, None], 2.0, [1, 2], "int64"),
        ([True, None], False, [True, False], "bool"),
        (pa.array([NAN, None, 1], pa.float16()), np.float32(0.5), [0.5, 0.5, 1], "float16"),
        ([NAN, 1.0], 0, [0, 1], "float64"),
        (["a", None], "", ["a", ""], "str"),
        ([b"a", None], b"b", [b"a", b"b"], "bytes"),
        ([None, None], 3, [3, 3], "int64"),
        ([datetime.date(1970, 1, 2), None], datetime.date(1970, 1, 4), [1, 3], "int32 date[D]"),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), -1, [[1, 2], [-1, -1]], "int8[2]"),
        ([[NAN], [1.0, NAN]], 0, [[0], [1, 0]], "float64[*]"),
        ([[1, None], [None]], 0, [[1, 0], [0]], "int64[*]"),
        ([[1], None, [2, 3]], [], [[1], [], [2, 3]], "int64[*]"),
        ([{"b": 1, "c": "x"}, None], 0, [{"b": 1, "c": "x"}, {"b": 0, "c": None}], "{'b': int64, 'c': str or None}"),
    ],
)
def test_fill_null_replaces_nulls_and_nan(tmp_path, values, fill_value, expected, expected_type):
    for store in open_columns(a=values), fl.write(tmp_path, pa.table({"a": values})):
        for filled in store.fill_null(fill_value), store.fill_null({"a": fill_value}):
            assert (read_column(filled, "a"), str(filled.schema["a"])) == (expected, expected_type)


def test_fill_null_replaces_nan_in_any_tensor():
    images = [torch.tensor([[NAN, 1]], dtype=torch.bfloat16), torch.full((2, 1), NAN, dtype=torch.bfloat16)]
    assert read_column(fl.open({"a": images}).fill_null(2), "a") == [[[2, 1]], [[2], [2]]]


def test_one_fill_value_applies_to_fields_of_its_kind():
    store = open_columns(a=[None, 1], b=[None, "x"])
    assert [store.fill_null(0)[0], store.fill_null("?")[0]] == [{"a": 0, "b": None}, {"a": None, "b": "?"}]


@pytest.mark.parametrize(
    ("values", "fill_value"),
    [
        ([1, None], 0.5),
        ([1, None], NAN),
        ([1, None], "x"),
        (pa.array([1, None], pa.uint8()), -1),
        (pa.array([1, None], pa.float16()), 1e9),
        ([True, None], 2),
        (["x", None], 0),
        ([[1], None, []], 0),
        ([datetime.date(2020, 1, 1), None], datetime.datetime(2020, 1, 1, 12)),
    ],
)
def test_fill_value_that_does_not_fit_raises(values, fill_value):
    for argument in fill_value, {"a": fill_value}:
        with pytest.raises(ValueError, match=r'sample\["a"\]'):
            open_columns(a=values).fill_null(argument)


def test_column_that_split_lacks_gets_type_of_other_split(tmp_path):
    train = {"id": [0], "a": pa.array([1], pa.float32()), "b": ["x"]}
    store = write_splits(tmp_path, train=train, test={"id": [1]}).fill_null(-1).encode_categories("b").fill_null(-1)
    assert store.schema["b"].class_names == ["x"]
    assert store.splits["test"].schema == store.splits["train"].schema
    assert store.splits["test"][0] == {"id": 1, "a": -1, "b": -1}


def test_codes_agree_between_all_views_of_store(tmp_path):
    store = write_splits(tmp_path, train={"a": ["c", "a"], "b": [10, 9]}, test={"a": [None, "b"], "b": [-1, 9]})
    train, test = store.splits.values()
    for view in train, test, train.subset([0]), test.filter(pc.field("b") > 0), train + train, fl.open(tmp_path):
        schema = view.fill_null("?").encode_categories(["a", "b"]).schema
        assert (schema["a"].class_names, schema["b"].class_names) == (["?", "a", "b", "c"], ["-1", "9", "10"])
    encoded = store.encode_categories(["a", "b"]).splits
    assert_same(encoded["train"][:], {"a": torch.tensor([2, 0]), "b": torch.tensor([2, 1])})
    assert read_column(encoded["test"], "a") == [None, 1]


def test_encoded_field_keeps_its_classes_and_accepts_names_as_fill_values():
    store = open_columns(a=[{"b": "y"}, None, {"b": "x"}]).encode_categories([("a", "b")])
    assert read_column(store.encode_categories([("a", "b")]), "a") == [{"b": 1}, None, {"b": 0}]
    filled = store.fill_null("other")
    assert (filled[:]["a"]["b"].tolist(), filled.schema["a"]["b"].class_names) == ([1, 2, 0], ["x", "y", "other"])
    with pytest.raises(ValueError, match=r'strings or integers, but sample\["a"\] is float64'):
        open_columns(a=[0.5]).encode_categories("a")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_stack_converts_fields_in_given_order(dtype):
    store = open_columns(id=["x", "y"], a=[1.0, 2.0], b=[True, False], meta=[{"c": 3}, {"c": 4}], last=[0, 0])
    batch = store.stack("a", [("meta", "c"), "a", "b"], dtype=dtype)[:]
    assert list(batch) == ["id", "a", "last"]
    assert_same(batch["a"], torch.tensor([[3, 1, 1], [4, 2, 0]], dtype=dtype))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("x", ["nullable"], "fill_null.*filter"),
        ("x", ["text"], "encode_categories"),
        ("x", ["array"], "leave it out"),
        ("x", [], "at least one field"),
        ("text", ["number"], "already a field"),
    ],
)
def test_invalid_stack_raises(name, fields, message):
    with pytest.raises(ValueError, match=message):
        open_columns(nullable=[None, 1], text=["a", "b"], array=[[1], [2]], number=[1, 2]).stack(name, fields)


@pytest.mark.parametrize(("value", "dtype"), [(0.5, torch.int64), (300.0, torch.uint8), (1e300, torch.float32)])
def test_stacked_value_outside_dtype_raises_unless_removed(value, dtype):
    store = open_columns(a=[1.0, value])
    with pytest.raises(ValueError, match=r'in sample\["a"\], the value is'):
        store.stack("x", ["a"], dtype=dtype)[0]
    assert read_column(store.subset([0]).stack("x", ["a"], dtype=dtype), "x") == [[1]]


def test_error_in_other_split_is_raised_when_that_split_is_used(tmp_path):
    store = write_splits(tmp_path, train={"a": [1], "b": ["y"]}, test={"a": [None, 2], "b": ["x", "x"]})
    train = store.splits["train"].stack("x", ["a"]).encode_categories("b")
    assert read_column(train, "b") == [1]
    for use_test_split in lambda: train.splits["test"][0], lambda: store.stack("x", ["a"]):
        with pytest.raises(ValueError, match="fill_null"):
            use_test_split()


def test_forked_workers_compute_columns_once(tmp_path, monkeypatch):
    write_blocks = ComputedSource._write_blocks

    def record_call(*arguments):
        (tmp_path / str(os.getpid())).touch()
        write_blocks(*arguments)

    monkeypatch.setattr(ComputedSource, "_write_blocks", record_call)
    view = open_columns(a=range(8)).stack("x", ["a"])
    assert not list(tmp_path.iterdir())
    batches = torch.utils.data.DataLoader(view, 2, num_workers=2, multiprocessing_context="fork")
    assert torch.cat([batch["x"] for batch in batches]).flatten().tolist() == list(range(8))
    assert len(list(tmp_path.iterdir())) == 1


def test_scratch_files_are_deleted_with_view_or_by_later_process(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(scratch_directory, "_directories", [])
    (tmp_path / "feedline-views-of-killed-process").mkdir()
    (tmp_path / "feedline-views-of-killed-process" / "ready").touch()
    view = open_columns(a=[1]).stack("x", ["a"])
    assert view[0]["x"].tolist() == [1]
    (directory,) = tmp_path.iterdir()
    scratch_directory._ScratchDirectory()  # leaves the directories of live processes
    assert len(list(directory.iterdir())) > 2
    del view
    gc.collect()
    assert {path.name for path in directory.iterdir()} == {"owner.lock", "ready"}


def test_copy_reads_computed_columns_over_other_chunks():
    store = fl.open(pa.Table.from_batches(pa.table({"id": range(5), "a": [None, 1.0, 2, 3, None]}).to_batches(3)))
    view = store.fill_null(9)
    expected, copied_view = view[:], pickle.loads(pickle.dumps(view))
    rechunked = pa.Table.from_batches(pa.table({"id": range(5), "a": [None, 1.0, 2, 3, None]}).to_batches(2))
    copied_view.source._parent = fl.open(rechunked).source  # as after a compaction
    assert_same(copied_view[:], expected)

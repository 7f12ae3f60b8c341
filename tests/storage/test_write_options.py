"""The sources that `write` takes, and its `batched`, `schema` and `on_error` arguments."""

import functools
import shutil
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from PIL import Image

import feedline as fl
from feedline.storage import blocks
from tests.support.datasets import FunctionDataset
from tests.support.helpers import assert_same

COLUMNS = {"x": np.arange(50, dtype=np.float32), "name": [str(index) for index in range(50)]}


@pytest.mark.parametrize(
    "create_source",
    [
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns, index=np.arange(50)[::-1] ** 2),
        lambda columns: pd.DataFrame(columns).astype({"name": "category"}),
        polars.DataFrame,
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(7),
        lambda columns: datasets.Dataset(pa.table(columns)),
        dict,
    ],
)
def test_tables_are_opened_and_written_as_rows(tmp_path, monkeypatch, create_source):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)
    fl.write(tmp_path, [{"other": 1}])
    for store in fl.open(create_source(COLUMNS)), fl.write(tmp_path, create_source(COLUMNS), mode="overwrite"):
        assert_same(store[:], COLUMNS | {"x": torch.arange(50.0)})


def test_named_index_of_a_frame_is_a_column(tmp_path):
    frame = pd.DataFrame({"id": [5, 6], 0: [1.5, 2.5]}).set_index("id")
    assert list(fl.write(tmp_path, frame)) == list(fl.open(frame)) == [{"0": 1.5, "id": 5}, {"0": 2.5, "id": 6}]


def test_nan_in_a_pandas_column_stays_nan(tmp_path):
    frame = pd.DataFrame({"x": np.array([np.nan, 1], np.float32), "nullable": pd.array([None, 1], "Float64")})
    frame.to_parquet(tmp_path / "a.parquet")
    for source in frame, pa.Table.from_pandas(frame), tmp_path / "a.parquet":
        for store in fl.open(source), fl.write(tmp_path / "store", source, mode="overwrite"):
            assert store[:]["x"].dtype == torch.float32 and store[:]["x"].isnan().tolist() == [True, False]
            assert store[:]["nullable"] == [None, 1.0]


@pytest.mark.parametrize(
    "url", ["s3://key:secret@bucket/x", Path("gs://bucket/x"), "https://127.0.0.1:1/a.csv", "ftp://secret@127.0.0.1/x"]
)
def test_url_is_never_a_local_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        functools.partial(fl.write, url, [1]),
        functools.partial(fl.write, "store", url),
        functools.partial(fl.open, url),
    ):
        with pytest.raises((ConnectionError, ValueError), match=r"unreachable|read-only|found a ftp://") as error:
            call(storage_options={"max_retries": 0})
        assert "secret" not in str(error.value) and not list(tmp_path.iterdir())


def test_strings_and_mappings_are_never_iterated_as_samples(tmp_path):
    for source, error_type in [("words", FileNotFoundError), (b"words", TypeError), ({"x": 1}, TypeError)]:
        with pytest.raises(error_type):
            fl.write(tmp_path / "store", source)
    assert list(fl.write(tmp_path / "store", ["some words", "a.jpg", "x" * 5000])) == [
        "some words",
        "a.jpg",
        "x" * 5000,
    ]


def test_arrow_encodings_give_the_values_that_pyarrow_gives(tmp_path):
    tensors = np.arange(18).reshape(3, 2, 3).transpose(0, 2, 1)
    table = pa.table(
        {
            "bool8": pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 2, -1], pa.int8())),
            "list_view": pa.ListViewArray.from_arrays([0, 2, 0], [1, 1, 2], [True, False, True]),
            "run_end": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
            "nested": pa.StructArray.from_arrays([pa.array(list("aba"), pa.string_view())], ["text"]),
            "permuted": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        }
    )[1:]
    expected = [row | {"permuted": tensor.tolist()} for row, tensor in zip(table.to_pylist(), tensors[1:])]
    assert fl.to_list(list(fl.open(table))) == fl.to_list(list(fl.write(tmp_path, table))) == expected


def test_hugging_face_dataset_with_torch_format_gives_the_dtypes_that_it_yields(tmp_path):
    columns = {"tokens": pa.array([[1, 2], [3]], pa.list_(pa.int32())), "weight": [0.1, None], "y": [1, 2]}
    dataset = datasets.Dataset(pa.table(columns)).with_format("torch")
    dataset.save_to_disk(tmp_path / "saved")
    for store in fl.open(dataset), fl.open(tmp_path / "saved"), fl.write(tmp_path / "store", dataset):
        torch.testing.assert_close(list(store), list(dataset), rtol=0, atol=0, equal_nan=True)
        assert store[:]["tokens"].values.dtype == torch.int64


def test_hugging_face_dataset_with_an_empty_split_opens(tmp_path):
    dataset = datasets.Dataset.from_dict({"y": [0, 1]}, datasets.Features(y=datasets.ClassLabel(names=["a", "b"])))
    splits = datasets.DatasetDict(empty=dataset.select([]), train=dataset)
    splits.save_to_disk(tmp_path / "saved")
    for source in splits, tmp_path / "saved":
        for store in fl.open(source), fl.write(tmp_path / "store", source, mode="overwrite"):
            assert {name: len(split) for name, split in store.splits.items()} == {"empty": 0, "train": 2}
            assert [split.schema["y"].class_names for split in store.splits.values()] == [["a", "b"]] * 2


def test_hugging_face_images_that_are_only_paths_are_embedded(tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (8, 8)).save(image_path := tmp_path / "images" / "a.png")
    features = datasets.Features(image=datasets.Image(), y=datasets.ClassLabel(names=["a"]))
    dataset = datasets.Dataset.from_dict({"image": [str(image_path)], "y": [0]}, features)
    expected = [{"image": {"bytes": image_path.read_bytes(), "path": "a.png"}, "y": 0}]
    stores = [
        fl.write(tmp_path / "a", dataset),
        fl.write(tmp_path / "b", fl.open(dataset).filter(pc.field("y") == "a")),
    ]
    shutil.rmtree(tmp_path / "images")
    assert all(list(store) == expected and store.schema["y"].class_names == ["a"] for store in stores)


def test_only_paths_of_a_live_dataset_are_embedded_in_a_concatenation(tmp_path):
    for name in "a", "b":
        (tmp_path / name).write_text(name)
    features = datasets.Features(image=datasets.Image())
    dataset = datasets.Dataset.from_dict({"image": [str(tmp_path / "a")]}, features)
    stored_rows = [{"image": {"bytes": b"c", "path": "c"}}, {"image": {"bytes": None, "path": str(tmp_path / "b")}}]
    for row_count in 1, 2:
        parts = [fl.write(tmp_path / "part", stored_rows[:row_count], mode="overwrite"), dataset]
        store = fl.write(tmp_path / "store", torch.utils.data.ConcatDataset(parts), mode="overwrite")
        assert list(store) == [*stored_rows[:row_count], {"image": {"bytes": b"a", "path": "a"}}]
        assert store.schema["image"]["bytes"].nullable == (row_count == 2)


def test_images_in_an_archive_are_embedded_also_after_map(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat/a.jpg", b"a")
    columns = {"image": [f"zip://cat/a.jpg::{tmp_path / 'photos.zip'}"] * 2}
    store = fl.open(datasets.Dataset.from_dict(columns, datasets.Features(image=datasets.Image())))
    for source, worker_count in (store, 0), (store.map(dict), 0), (store.map(dict), 1):
        actual = fl.write(tmp_path / "store", source, mode="overwrite", num_workers=worker_count)
        assert list(actual) == [{"image": {"bytes": b"a", "path": "a.jpg"}}] * 2


def test_missing_image_file_is_named_or_skipped(tmp_path):
    (tmp_path / "a").write_text("a")
    columns = {"image": [str(tmp_path / name) for name in "aba"], "id": [0, 1, 2]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    with pytest.raises(ValueError, match=r"sample 1: .*b: No such file"):
        fl.write(tmp_path / "store", dataset)
    with pytest.warns(UserWarning, match="skipped 1 invalid row"):
        assert fl.write(tmp_path / "store", dataset, on_error="skip")[:]["id"].tolist() == [0, 2]


def test_batches_of_columns_may_reuse_their_buffers(tmp_path):
    def generate_batches():
        values = torch.empty(2, 3, dtype=torch.bfloat16)
        for index in range(3):
            yield {"x": values.fill_(index), "meta": {"tokens": [[index] * index, [7]], "name": ["a", "b"]}}

    batch = fl.write(tmp_path / "a", generate_batches(), batched=True)[:]
    assert batch["x"][:, 0].tolist() == [0, 0, 1, 1, 2, 2] and batch["meta"]["name"] == ["a", "b"] * 3
    assert batch["meta"]["tokens"].values.tolist() == [7, 1, 7, 2, 2, 7]
    assert len(list((tmp_path / "a").glob("*.arrow"))) <= 2
    with pytest.raises(ValueError, match="batch 1: expected arrays of equal length"):
        fl.write(tmp_path / "b", [{"x": [1], "y": [1]}, {"x": [1], "y": []}], batched=True)
    with pytest.raises(TypeError, match="batch 0 must be a dict of columns"):
        fl.write(tmp_path / "b", [[1, 2]], batched=True)


@pytest.mark.parametrize(
    ("declared", "values", "expected_type", "expected_values"),
    [
        (torch.float32, [0.1, 2], "float32", [np.float32(0.1), 2]),
        (torch.bfloat16, [[0.5], [2, 3]], "bfloat16[*]", [[0.5], [2, 3]]),
        (np.uint16, [[1, 2], [3, 4]], "uint16[2]", [[1, 2], [3, 4]]),
        (pa.list_(pa.int8()), [[1, 2], [3, 4]], "int8[*]", [[1, 2], [3, 4]]),
        (pa.list_(pa.string()), [[], []], "list of str", [[], []]),
        (str, [7, "n/a", True], "str", ["7", "n/a", "true"]),
        (int, ["7", 8.0], "int64", [7, 8]),
        (int | None, [1, 2], "int64 or None", [1, 2]),
        ("float32", [None, None], "float32 or None", [None, None]),
        (bool, [0, 1], "bool", [False, True]),
        (["dog", "cat"], ["cat", "dog"], "int64", [1, 0]),
        ({"a": "uint8"}, [{"a": 1, "b": 2}], "{'a': uint8, 'b': int64}", [{"a": 1, "b": 2}]),
        ("timestamp[s]", ["1970-01-01 00:01:00"], "int64 timestamp[s]", [60]),
    ],
)
def test_declared_type_converts_values(tmp_path, declared, values, expected_type, expected_values):
    store = fl.write(tmp_path, [{"x": value, "id": 0} for value in values], schema={"x": declared})
    assert str(store.schema["x"]) == expected_type
    assert [fl.to_list(sample["x"]) for sample in store] == expected_values


@pytest.mark.parametrize(
    ("schema", "values", "message"),
    [
        ({"x": torch.uint8}, [1, 256], r'sample 1\["x"\]: the value is 256, and uint8 cannot'),
        ({"x": int}, [1, 1.5], r"sample 1.*1.5, and int64 cannot"),
        ({"x": torch.float16}, [1e9], "float16 cannot represent"),
        ({"x": ["a"]}, ["a", "b"], r"sample 1.*the class 'b' is not among \['a'\]"),
        ({"x": ["a"]}, [1], "the label 1 has no name"),
        ({"x": pa.list_(pa.int64(), 2)}, [[1, 2], [3]], r"sample 1.*expected int64\[2\]"),
        ({"typo": int}, [1], "schema names the field 'typo', but the available fields are"),
        ({"x": "integer"}, [1], r'schema\["x"\] must be a dtype'),
        ("x", [1], "schema must be a mapping"),
    ],
)
def test_value_that_does_not_fit_the_declared_type_is_refused(tmp_path, schema, values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.write(tmp_path / "store", [{"x": value} for value in values], schema=schema)
    assert not list(tmp_path.iterdir())


def test_whole_schema_may_come_from_arrow_or_another_store(tmp_path):
    arrow_schema = pa.schema({"x": pa.float32(), "y": pa.int8()})
    store = fl.write(tmp_path / "a", [{"x": 1, "y": 2}], schema=arrow_schema)
    assert str(store.schema) == "{'x': float32, 'y': int8}"
    assert fl.write(tmp_path / "b", pa.table({"x": [1], "y": [2]}), schema=store.schema).schema == store.schema
    unlabelled_store = fl.write(tmp_path / "c", [{"x": 1}], schema=arrow_schema)
    assert fl.to_list(unlabelled_store[0]) == {"x": 1.0, "y": None}


def create_unreliable_sample(index):
    return {"id": {13: "text", 27: {1}}.get(index, index) if index != 20 else 1 // 0}


@pytest.mark.parametrize("worker_count", [0, 2])
def test_skipped_samples_are_counted_and_named(tmp_path, worker_count):
    dataset = FunctionDataset(60, create_unreliable_sample)
    with pytest.warns(UserWarning, match="skipped 3 invalid rows") as records:
        store = fl.write(tmp_path, dataset, on_error="skip", num_workers=worker_count)
    assert store[:]["id"].tolist() == [index for index in range(60) if index not in (13, 20, 27)]
    assert all(f"sample {index}" in str(records[0].message) for index in (13, 20, 27))

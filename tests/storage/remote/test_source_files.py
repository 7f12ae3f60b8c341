import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.storage.remote import source_files
from feedline.storage.remote.client import parse_location
from feedline.storage.scratch_directory import get_scratch_directory
from tests.cli.helpers import encode_image
from tests.storage.remote.helpers import create_rows, read_ids
from tests.support.proxy import FAULTS


def write_tar(path, start):
    with tarfile.open(path, "w") as archive:
        member = tarfile.TarInfo(f"{start}.txt")
        member.size = 1
        archive.addfile(member, io.BytesIO(b"x"))


WRITERS = {
    "parquet": lambda path, start: pq.write_table(pa.table({"id": [start, start + 1]}), path),
    "arrow": lambda path, start: pyarrow.feather.write_feather(pa.table({"id": [start]}), path),
    "csv.gz": lambda path, start: path.write_bytes(gzip.compress(f"id,x\n{start},{start or 'a'}\n".encode())),
    "jsonl": lambda path, start: path.write_text(json.dumps({"id": start}) + "\n"),
    "json": lambda path, start: path.write_text(json.dumps([{"id": start}])),
    "txt": lambda path, start: path.write_text(f"line {start}\n"),
    "npy": lambda path, start: np.save(path, np.arange(start, start + 2)),
    "npz": lambda path, start: np.savez(path, id=np.arange(start, start + 2)),
    "tar": write_tar,
}


def read_splits(store):
    return {name: (split.schema, fl.to_list(list(split))) for name, split in store.splits.items()}


@pytest.fixture
def upload_files(minio, bucket_url, tmp_path):
    def upload(names, write_file):
        for index, name in enumerate(names):
            (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(path, index * 10)
        minio.upload_directory(tmp_path / "source", bucket_url)
        return tmp_path / "source"

    return upload


@pytest.mark.parametrize("suffix", WRITERS)
def test_remote_files_give_the_same_rows_as_local_files(upload_files, bucket_url, tmp_path, suffix):
    names = [f"{stem}.{suffix}" for stem in ("train-10", "train-2", "test-0", ".hidden/train-3")]
    directory = upload_files(names, WRITERS[suffix])
    actual, expected = fl.write(tmp_path / "a", bucket_url), fl.write(tmp_path / "b", directory)
    assert list(actual.splits) == ["train", "test"] and read_splits(actual) == read_splits(expected)


def test_patterns_partitions_and_images_match_local_files(upload_files, bucket_url):
    upload_files([f"table/year={year}/part-{index}.parquet" for year in (1, 2) for index in (0, 1)], WRITERS["parquet"])
    image_names = ["images/cat/a.png", "images/cat/b.png", "images/dog/a.png"]
    directory = upload_files(image_names, lambda path, start: path.write_bytes(encode_image((start, 0, 0))))
    for sources in (
        ["table"],
        ["table/**/*.parquet"],
        ["table/year=?/part-[1].parquet"],
        ["table/*=2"],
        ["table/year=2/part-1.parquet", "table/year=1"],
        ["images"],
    ):
        actual, expected = (fl.open([Path(root, source) for source in sources]) for root in (bucket_url, directory))
        assert read_splits(actual) == read_splits(expected)


def test_conversion_is_reused_until_an_object_changes(minio, proxy):
    path = parse_location("s3://public/conversion/rows.jsonl")
    url = f"{proxy.endpoint}/public/conversion/rows.jsonl?token=hunter2"
    path.write_bytes(b'{"id": 1}\n')
    assert read_ids(url) == [1]
    first_request_count = proxy.request_count
    assert read_ids(url) == [1] and proxy.request_count == 2 * first_request_count - 1
    path.write_bytes(b'{"id": 2}\n')
    assert read_ids(url) == [2]


def test_downloads_are_bounded_and_not_repeated(upload_files, bucket_url, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "WINDOW_BYTES", 1)
    upload_files([f"{index}.parquet" for index in range(12)], WRITERS["parquet"])
    file_counts = []
    proxy.choose_fault = lambda request: file_counts.append(len(list(get_scratch_directory().glob("tmp*/tmp*"))))
    assert len(fl.write(tmp_path / "store", bucket_url, storage_options=proxy.storage_options)) == 24
    assert sum(request.path.endswith(".parquet") and "range" not in request.headers for request in proxy.requests) == 12
    assert 0 < max(file_counts) <= 4


def test_failed_download_is_not_skipped_as_an_invalid_row(upload_files, bucket_url, proxy, tmp_path):
    upload_files([f"cat/{index}.png" for index in range(3)], lambda path, _: path.write_bytes(encode_image("red")))
    proxy.choose_fault = lambda request: "503" if request.path.endswith("2.png") else None
    with pytest.raises(ConnectionError, match=r"cat/2\.png \(HTTP 503"):
        fl.write(
            tmp_path / "a", bucket_url, on_error="skip", storage_options=proxy.storage_options | {"max_retries": 0}
        )

    def replace_object(request):
        if request.path.endswith("2.png"):
            parse_location(f"{bucket_url}/cat/2.png").write_bytes(encode_image("blue"))

    proxy.choose_fault = replace_object
    with pytest.raises(ValueError, match=r"cat/2\.png changed while it was read"):
        fl.write(tmp_path / "a", bucket_url, on_error="skip", storage_options=proxy.storage_options)


@pytest.mark.parametrize("seed_count", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_network_faults_give_the_right_rows(upload_files, bucket_url, proxy, tmp_path, seed_count):
    upload_files([f"{index}.jsonl" for index in range(6)], WRITERS["jsonl"])
    options = proxy.storage_options | {"timeout": 0.2}
    for seed in range(seed_count):
        proxy.inject_random_faults(0.3, seed, FAULTS if seed else ["flipped_byte"])
        fl.write(tmp_path / str(seed), bucket_url, storage_options=options)
        assert read_ids(tmp_path / str(seed)) == list(range(0, 60, 10))
    assert any(request.fault for request in proxy.requests)


def test_errors_name_the_url(upload_files, bucket_url, tmp_path):
    upload_files(["delta/a.parquet", "delta/_delta_log/0.json", "short/a-00000-of-00002.parquet"], WRITERS["parquet"])
    upload_files(["bad.jsonl"], lambda path, _: path.write_text('{"id": 1}\n{\n'))
    fl.write(f"{bucket_url}/unfinished", create_rows(0, 1))
    parse_location(bucket_url).delete_objects(["unfinished/manifest.json"])
    for name, message in (
        ("bad.jsonl", ", line 2"),
        ("delta", " is a table in Delta Lake format"),
        ("short", " has 1 of 2 shards"),
        ("missing", " does not exist"),
        ("*.csv", " does not exist, and matches no objects"),
        ("unfinished", ": it has no manifest.json"),
    ):
        with pytest.raises((ValueError, FileNotFoundError)) as error_info:
            fl.write(tmp_path / "store", f"{bucket_url}/{name}")
        assert f"{bucket_url}/{name}{message}" in str(error_info.value)

"""Detection of corrupt data files."""

import io

import datasets
import polars
import pyarrow as pa
import pytest

import feedline as fl
from feedline.storage.splits import map_arrow_file
from tests.storage.helpers import create_samples
from tests.support.helpers import run_python


def test_truncated_file_and_flipped_bit_are_detected(tmp_path):
    fl.write(tmp_path, create_samples(0, 100))
    (path,) = tmp_path.glob("*.arrow")
    data = bytearray(path.read_bytes())
    path.write_bytes(data[:-1])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        fl.open(tmp_path)
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    store = fl.write(tmp_path, create_samples(0, 1), mode="append")
    for operation in (store.verify, store.compact):
        with pytest.raises(ValueError, match=f"{path.name} is corrupt"):
            operation()


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_corrupt_byte_at_any_offset_causes_no_out_of_bounds_read(tmp_path, step):
    code = """
        import pathlib, sys, feedline as fl
        directory = pathlib.Path(sys.argv[1])
        fl.write(directory, [{"t": [1] * n, "s": "x" * n, "w": [0.5] * 30, "l": ["a"] * n} for n in range(4)])
        (path,) = directory.glob("*.arrow")
        data, error_count = path.read_bytes(), 0
        for offset in range(0, len(data), int(sys.argv[2])):
            path.unlink()
            path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x41]) + data[offset + 1 :])
            try:
                store = fl.open(directory)
                store[:], store[3]
            except ValueError:
                error_count += 1
        print(error_count)
    """
    assert int(run_python(code, tmp_path, str(step))) > 100 // step


@pytest.mark.parametrize("use_legacy_format", [False, True])
def test_stream_truncated_at_any_offset_is_rejected(tmp_path, use_legacy_format):
    sink, path = io.BytesIO(), tmp_path / "a.arrows"
    # The bytes of the last value equal the end-of-stream marker.
    batches = [pa.record_batch({"name": pa.array([name]).dictionary_encode(), "x": [2**32 - 1]}) for name in "ab"]
    options = pa.ipc.IpcWriteOptions(use_legacy_format=use_legacy_format)
    with pa.ipc.new_stream(sink, batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    data = sink.getvalue()
    for size in range(0, len(data), 4):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"a\.arrows is not a valid Arrow file"):
            map_arrow_file(path)
    path.write_bytes(data)
    assert map_arrow_file(path)[1] == batches


def test_streams_of_hugging_face_and_polars_are_accepted_unless_concatenated(tmp_path):
    dataset = datasets.Dataset.from_dict({"x": [1, 2]})
    dataset.save_to_disk(tmp_path)
    dataset.map(dict, cache_file_name=str(tmp_path / "cache.arrow"))
    polars.DataFrame({"x": [1, 2]}).write_ipc_stream(tmp_path / "polars.arrow")
    assert [map_arrow_file(path)[1][0].to_pydict() for path in tmp_path.glob("*.arrow")] == [{"x": [1, 2]}] * 3
    (tmp_path / "two.arrow").write_bytes((tmp_path / "polars.arrow").read_bytes() * 2)
    with pytest.raises(ValueError, match="a second stream"):
        map_arrow_file(tmp_path / "two.arrow")

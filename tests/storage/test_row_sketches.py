import numpy as np
import pytest

import feedline as fl
from feedline.storage.layout import Chunk
from feedline.storage.readers.stores import iter_store_chunks
from feedline.storage.row_sketches import RowSketch, ValueSketch, mix_bits

VALUE_FACTORIES = {
    "integer": lambda index: index,
    "half": lambda index: np.float16(index),
    "complex": lambda index: np.complex64(index * 1j),
    "text": lambda index: "x" * index,
    "bytes": lambda index: bytes([index]),
    "matrix": lambda index: np.eye(3)[:2] * index,
    "ragged_frames": lambda index: np.ones((index, 2), np.uint8),
    "variable_shape": lambda index: np.ones((index % 3 + 1, index + 1), bool),
    "strings": lambda index: ["a", None, str(index)],
    "records": lambda index: [{"x": [1] * index, "empty": {}}],
    "nullable": lambda index: {"x": index, "y": None} if index else None,
}


def create_sketch(field, *arrays):
    sketch = RowSketch()
    for array in arrays:
        sketch.add_chunk(Chunk(field, array))
    return sketch


@pytest.mark.parametrize("name", VALUE_FACTORIES)
def test_digest_depends_on_values_but_not_on_order_or_chunks(name, tmp_path):
    rows = [{"value": VALUE_FACTORIES[name](index), "no_values": np.zeros(0)} for index in range(12)]
    ((field, array),) = iter_store_chunks(fl.write(tmp_path / "store", rows))
    expected = create_sketch(field, array)
    actual = create_sketch(field, array[7:], array[3:7].take([2, 0, 3, 1]))
    actual.add_sketch(create_sketch(field, array[:3]))
    assert (actual.digest, actual.rows.hashes.tolist()) == (expected.digest, expected.rows.hashes.tolist())
    assert len(expected.rows.hashes) == 12 and create_sketch(field, array[1:]).digest != expected.digest


@pytest.mark.parametrize("overlap", [0, 0.5, 1])
def test_overlap_is_estimated_from_a_sample(overlap):
    left, right = ValueSketch(), ValueSketch()
    for values in np.arange(20_000, dtype=np.uint64).reshape(4, -1):
        left.add_hashes(mix_bits(values))
        right.add_hashes(mix_bits(values + np.uint64(20_000 * (1 - overlap))))
    assert left.is_unique and left.estimate_overlap(right) == pytest.approx(overlap, abs=0.1)
    left.add_hashes(mix_bits(values))
    assert not left.is_unique

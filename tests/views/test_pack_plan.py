import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.sampling import packing
from feedline.sources.fingerprints import compute_digest, compute_mapped_digest
from feedline.views import pack_plan
from tests.support.helpers import assert_same
from tests.views.helpers import create_documents

pytestmark = pytest.mark.filterwarnings("ignore:pack with overflow")


@pytest.fixture
def plan_directory(tmp_path, monkeypatch):
    """Cache every plan, however small."""
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pack_plan, "_MAX_UNCACHED_SEGMENTS", 0)
    return tmp_path / "cache" / "plans"


@pytest.fixture
def pattern_search():
    with mock.patch.object(pack_plan, "RowPatterns", wraps=packing.RowPatterns) as search:
        yield search


def list_plans(directory):
    return [path for path in directory.iterdir() if path.suffix != ".lock"]


def pack_documents(lengths=(3, 0, 19, 8, 5, 2, 2, 7), **options):
    return fl.pack(create_documents(lengths), "tokens", 8, **options)


def open_many_documents():
    lengths = np.arange(150_000) * 7919 % 10007 % 90
    offsets = np.concatenate([[0], lengths.cumsum()])
    return fl.open(pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint8))}))


# Recorded from the release that planned all documents in one array. Its checkpoints contain these.
@pytest.mark.parametrize(
    ("length", "overflow", "expected"),
    [
        (512, "split", "9c840abeafe5782e77079bd496877f4b"),
        (32, "split", "a80e0589aa2781ae2881c76f7d71e4e1"),
        (64, "drop", "21949ed43df4664df803999700d8efc6"),
    ],
)
def test_blocks_and_cache_keep_the_fingerprint_of_earlier_releases(
    length, overflow, expected, plan_directory, monkeypatch
):
    monkeypatch.setattr(pack_plan, "_ASSIGNMENT_BLOCK_SIZE", 40_001)
    monkeypatch.setattr(packing, "_REPEAT_BLOCK_SIZE", 999)
    assert fl.pack(open_many_documents(), "tokens", length, overflow=overflow).get_fingerprint() == expected


@pytest.mark.parametrize("dtypes", [("i4", "i4"), ("i4", "i8"), ("i8", "i4")])
@pytest.mark.parametrize("size", [0, 5, 16])
def test_mapped_digest_equals_the_copying_digest(dtypes, size):
    parts = "text", 300, np.arange(size, dtype=dtypes[0]), np.arange(16, dtype=dtypes[1])
    assert compute_mapped_digest(*parts) == compute_digest(*parts)


def test_concurrent_and_later_calls_share_one_plan(plan_directory, pattern_search):
    with ThreadPoolExecutor(3) as executor:
        first, *others = executor.map(lambda _: pack_documents(), range(3))
    for view in (*others, pack_documents(), pickle.loads(pickle.dumps(first))):
        assert_same(first[:], view[:])
    assert pattern_search.call_count == len(list_plans(plan_directory)) == 1


def test_other_lengths_or_overflow_have_their_own_plan(plan_directory):
    for lengths, overflow in [([3, 9], "split"), ([9, 3], "split"), ([9, 3], "truncate")]:
        pack_documents(lengths, overflow=overflow)
    assert len(list_plans(plan_directory)) == 3


@pytest.mark.parametrize("damage", ["deleted", "empty", "truncated", "changed"])
def test_damaged_plan_is_rebuilt(plan_directory, damage):
    packed = pack_documents()
    expected, pickled = packed[:], pickle.dumps(packed)
    (path,) = list_plans(plan_directory)
    content = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        changed = content[:4096] + b"\x7f" + content[4097:]
        path.write_bytes({"empty": b"", "truncated": content[:4100], "changed": changed}[damage])
    assert_same(expected, pickle.loads(pickled)[:])
    assert path.read_bytes() == content


def test_unwritable_cache_falls_back_to_memory(plan_directory, monkeypatch, tmp_path):
    expected = pack_documents()[:]
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="set FEEDLINE_CACHE_DIR"):
        assert_same(expected, pack_documents()[:])


def test_new_plan_deletes_those_unused_for_a_month(plan_directory):
    pack_documents([1]), pack_documents([2])
    for path in list_plans(plan_directory):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    pack_documents([2]), pack_documents([3])
    assert len(list_plans(plan_directory)) == 2


def test_error_names_the_overflowing_sample_in_a_later_block():
    store = open_many_documents().subset([0] * 70_000 + [1])
    with pytest.raises(ValueError, match="sample 70000 has length 89"):
        fl.pack(store, "tokens", 8, overflow="error")

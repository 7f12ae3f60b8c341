import pickle
from unittest import mock

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.views import chunk as chunk_module
from tests.support.helpers import assert_same
from tests.views.helpers import compare_with_collation, create_documents, open_columns, to_python, write_splits


def chunk_by_token(documents, length, eos):
    stream = [(index, token) for index, tokens in enumerate(documents) for token in tokens + [eos] * (eos is not None)]
    rows = {"tokens": [], "labels": [], "position_ids": [], "segment_ids": []}
    for start in range(0, len(stream), length):
        row, previous_index, position, segment = [], None, 0, 0
        for index, token in stream[start : start + length]:
            position, segment = (position + 1, segment) if index == previous_index else (0, segment + 1)
            row.append((token, token if position else -100, position, segment))
            previous_index = index
        row += [(eos or 0, -100, 0, 0)] * (length - len(row))
        for column, values in zip(rows.values(), zip(*row)):
            column.append(list(values))
    return rows


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=20),
    st.integers(1, 12),
    st.sampled_from([None, 0, 70000]),
    st.sampled_from([1, 3, 100]),
)
def test_rows_equal_the_cut_concatenation(lengths, length, eos, max_index_entries):
    documents = [list(range(100 * index + 1, 100 * index + 1 + each)) for index, each in enumerate(lengths)]
    store = fl.open({"tokens": [np.array(document, np.uint16) for document in documents]})
    with mock.patch.multiple(chunk_module, _MAX_INDEX_ENTRIES=max_index_entries, LENGTH_BLOCK_SIZE=4):
        rows = pickle.loads(pickle.dumps(fl.chunk(store, "tokens", length, eos=eos, labels_from="tokens")))
    assert to_python(rows[:]) == chunk_by_token(documents, length, eos)
    assert {column.dtype for column in rows[:].values()} == {torch.int64}


def test_many_batches_of_a_filtered_concatenation_equal_the_reference():
    lengths = np.random.default_rng(0).integers(0, 99, 300).tolist()
    store = create_documents(lengths[:100]) + create_documents(lengths[100:], first_id=100)
    store = store.filter(pc.field("id") != 7).subset(slice(None, None, -1))
    batches = list(fl.DataLoader(fl.chunk(store, "tokens", 64, eos=5, labels_from="labels"), 7))
    actual = {key: torch.cat([batch[key] for batch in batches]).tolist() for key in batches[0]}
    assert actual == chunk_by_token([sample["tokens"].tolist() for sample in store], 64, 5)


def test_rows_compose_with_other_views_and_resume():
    def create_loader(eos=1):
        first = fl.chunk(create_documents([5, 9, 2, 14]), "tokens", 4, eos=eos)
        second = fl.pack(create_documents([3, 4, 1], first_id=4), "tokens", 4)
        full_rows = first.filter(lambda batch: batch["segment_ids"].all(1))
        return fl.DataLoader(fl.mix([full_rows + second, first.subset([0, 2])], [2, 1]), 2, shuffle=True, seed=0)

    loader, resumed_loader = create_loader(), create_loader()
    assert compare_with_collation(loader.dataset)
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    resumed_loader.load_state_dict(state)
    assert_same(list(iterator), list(resumed_loader))
    with pytest.raises(ValueError, match=r"content|samples"):
        create_loader(eos=None).load_state_dict(state)


def test_splits_are_chunked_alike(tmp_path):
    store = write_splits(tmp_path, train={"tokens": [[1, 2, 3]]}, test={"tokens": [[4], [5]]})
    rows = fl.chunk(store.splits["train"], "tokens", 2, eos=9).select("tokens")
    assert to_python(rows.splits["test"][:]) == {"tokens": [[4, 9], [5, 9]]}


def test_nested_and_label_fields():
    store = create_documents([2, 1])
    assert fl.chunk(store, "labels", 4)[0]["labels"].tolist() == [-100, 2, -100, -100]
    nested = open_columns(text=[{"ids": [1, 2]}, {"ids": [3]}])
    row = to_python(fl.chunk(nested, ("text", "ids"), 4, labels_from=("text", "ids"))[0])
    assert (row["ids"], row["labels"]) == ([1, 2, 3, 0], [-100, 2, -100, -100])


def test_frames_keep_their_inner_shape_and_dtype():
    store = fl.open({"frames": [np.full((3, 2), 0.5, "f4"), np.ones((1, 2), "f4")]})
    assert fl.chunk(store, "frames", 2, dtype=None)[1]["frames"].tolist() == [[0.5, 0.5], [1, 1]]


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        ("n", {}, "expected sequences"),
        (["a", "b"], {}, "must name one field"),
        ("a", {"length": 0}, "length must be a positive integer"),
        ("a", {"eos": 70000, "dtype": torch.int16}, "70000 does not fit"),
        ("a", {"labels_from": "b"}, "differ in length in sample 1"),
        ("a", {"labels_from": "x"}, "field of integers"),
        ("a", {"eos": [1, 2]}, "eos must be one integer"),
        ("a", {"labels_from": True}, "labels_from must name one field"),
        ("x", {}, "pass dtype=None"),
    ],
)
def test_invalid_arguments_raise(field, options, message):
    store = fl.open({"a": [[1], [1, 2]], "b": [[1], [1]], "n": [1, 2], "x": [[0.5], [0.5, 1.0]]})
    with pytest.raises((TypeError, ValueError), match=message):
        fl.chunk(store, field, **{"length": 2} | options)

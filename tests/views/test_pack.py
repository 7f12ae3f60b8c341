import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.views import pack_reader
from tests.views.helpers import compare_with_collation, create_documents, to_python

OVERFLOW_MODES = st.sampled_from(["split", "truncate", "drop"])


def open_tokens(documents, dtype=np.uint16, **columns):
    return fl.open({"tokens": [np.array(document, dtype) for document in documents], **columns})


@pytest.mark.filterwarnings("ignore:pack with overflow")
@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.integers(1, 12), OVERFLOW_MODES)
def test_packed_rows_contain_each_token_once(lengths, length, overflow):
    store = create_documents(lengths)
    packed = pickle.loads(pickle.dumps(fl.pack(store, ["tokens", "labels"], length, pad=-1, overflow=overflow)))
    actual_tokens = []
    for row in packed:
        tokens, labels, positions, segments = (column.tolist() for column in row.values())
        token_count = np.count_nonzero(segments)
        assert (
            len(tokens) == length
            and segments[:token_count] == np.cumsum(np.array(positions[:token_count]) == 0).tolist()
        )
        assert labels == [token if position else -100 for token, position in zip(tokens, positions)]
        assert tokens[token_count:] == [-1] * (length - token_count)
        assert positions[:token_count] == [(token % 100 - 1) % length for token in tokens[:token_count]]
        assert all(tokens[index] == tokens[index - 1] + 1 for index in range(token_count) if positions[index])
        actual_tokens += tokens[:token_count]
    expected_sequences = [
        sample["tokens"][: length if overflow == "truncate" else None].tolist()
        for sample in store
        if overflow != "drop" or len(sample["tokens"]) <= length
    ]
    assert packed.dropped_token_count == sum(lengths) - len(actual_tokens)
    assert packed.overflow_sample_count == sum(each > length for each in lengths)
    assert sorted(actual_tokens) == [token for tokens in expected_sequences for token in tokens]
    assert compare_with_collation(packed)


def test_pad_and_first_apply_per_field():
    store = fl.open({"frames": [np.ones((2, 2), "f4"), np.ones((1, 2), "f4")], "w": [[1.0, 1.0], [1.0]]})
    row = fl.pack(store, ["frames", "w"], 4, pad={"frames": 9}, first={"w": 0.5})[0]
    assert row["frames"][:, 0].tolist() == [1, 1, 1, 9] and row["w"].tolist() == [0.5, 1, 0.5, 0]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ("a", {"overflow": "error"}, "sample 1 has length 3"),
        (["a", "b"], {}, "differ in length in sample 1"),
        ("n", {}, "expected sequences"),
        ("a", {"pad": 0.5}, "fill value"),
        ("a", {"first": {"b": 0}}, "not among the packed fields"),
        ("a", {"overflow": "wrap"}, "overflow must be one of"),
        ("a", {"dtype": torch.float32}, "applies to fields of its kind"),
        ("a", {"labels_from": "b"}, "differ in length in sample 1"),
        ("a", {"labels_from": "n"}, "expected sequences"),
    ],
)
def test_invalid_arguments_raise(fields, options, message):
    with pytest.raises(ValueError, match=message):
        fl.pack(fl.open({"a": [[1], [1, 2, 3]], "b": [[1], [1]], "n": [1, 2]}), fields, 2, **options)


def test_labels_default_applies_when_first_sets_another_field():
    def get_first_label(**options):
        return fl.pack(create_documents([2]), ["tokens", "labels"], 4, **options)[0]["labels"][0].item()

    assert [get_first_label(first=first) for first in (None, {"tokens": 0}, {"labels": 7}, {})] == [-100, -100, 7, 1]


def test_uint16_tokens_become_model_ready_rows():
    store = open_tokens([[65535, 2, 3], [4, 5]])
    packed = fl.pack(store, "tokens", 6, pad=-1, dtype=torch.int64, labels_from="tokens")
    assert to_python(packed[0]) == {
        "tokens": [65535, 2, 3, 4, 5, -1],
        "labels": [-100, 2, 3, -100, 5, -100],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "segment_ids": [1, 1, 1, 2, 2, 0],
    }
    assert {packed.schema[key].dtype for key in packed[0]} == {row.dtype for row in packed[0].values()} == {torch.int64}
    row = fl.pack(store, "tokens", 6, first={"tokens": 9}, labels_from="tokens")[0]
    assert (row["tokens"].dtype, row["labels"].dtype) == (torch.uint16, torch.int64)
    assert fl.pack(store, "tokens", 6, first={"labels": 7}, labels_from="tokens").select("labels")[0]["labels"][3] == 7
    with pytest.raises(ValueError, match="already a field"):
        fl.pack(create_documents([2]), ["tokens", "labels"], 4, labels_from="tokens")


def test_labels_do_not_inherit_the_first_value_of_their_source():
    options = {"first": {"tokens": 9, "labels": None}, "pad": {"tokens": 8}, "labels_from": "tokens"}
    row = to_python(fl.pack(open_tokens([[1, 2]], np.int64), "tokens", 3, **options)[0])
    assert (row["tokens"], row["labels"]) == ([9, 2, 8], [1, 2, -100])


def test_dtype_converts_fields_of_its_kind_and_never_changes_an_integer():
    store = open_tokens([[1, 300]], weights=[np.array([0.5, 1.5], "f4")])

    def read_row(dtype):
        return fl.pack(store, ["tokens", "weights"], 3, dtype=dtype)[0]

    assert [row.dtype for row in read_row(torch.int32).values()][:2] == [torch.int32, torch.float32]
    assert torch.equal(read_row(torch.bfloat16)["weights"], torch.tensor([0.5, 1.5, 0], dtype=torch.bfloat16))
    assert read_row({"tokens": torch.float64})["tokens"].tolist() == [1.0, 300.0, 0.0]
    with pytest.raises(ValueError, match=r"tokens.*300, and uint8 cannot represent it"):
        read_row(torch.uint8)
    with pytest.raises(TypeError, match=r"dtype must be a torch\.dtype"):
        read_row("int64")


@pytest.mark.parametrize(
    ("overflow", "message"),
    [("drop", "dropped 1 of 2 samples.*7 of 10 tokens"), ("truncate", "truncated 1 of 2 samples.*3 of 10 tokens")],
)
def test_lost_tokens_are_reported(overflow, message):
    with pytest.warns(UserWarning, match=message) as records:
        fl.pack(create_documents([3, 7]), "tokens", 4, overflow=overflow)
    assert records[0].filename == __file__


def test_attention_mask_is_left_out_and_must_have_no_zeros():
    store = open_tokens([[1, 2], [3], [4, 0]], attention_mask=[[1, 1], [1], [1, 0]])
    packed = fl.pack(store.subset([0, 1]), ["tokens", "attention_mask"], 4)
    assert list(packed[0]) == list(packed.schema) == ["tokens", "position_ids", "segment_ids"]
    with pytest.raises(ValueError, match=r"attention_mask.* of sample 2 has zeros"):
        fl.pack(store, ["tokens", "attention_mask"], 8)[0]


@pytest.mark.parametrize("dtypes", [(torch.int64, torch.int64), (torch.int32, None), (torch.int64, None)])
def test_concatenation_reconciles_row_dtypes_without_converting_equal_ones(dtypes):
    stores = open_tokens([[1, 2]]), open_tokens([[70000, 4]], np.int64)
    parts = [fl.pack(store, "tokens", 2, dtype=dtype, labels_from="tokens") for store, dtype in zip(stores, dtypes)]
    joined = fl.concat(parts)
    assert to_python(joined[:])["tokens"] == [[1, 2], [70000, 4]]
    assert joined[0]["tokens"].dtype == torch.int64 and compare_with_collation(joined)
    assert (joined.datasets[0] is parts[0]) == (dtypes[0] == torch.int64)


@pytest.mark.parametrize("view_name", ["pack", "chunk"])
@pytest.mark.parametrize(("max_length", "dtype"), [(12, np.uint16), (12, np.int64), (900, np.uint16), (900, np.int64)])
def test_batch_groups_equal_rows_that_are_built_by_sample(view_name, max_length, dtype, monkeypatch):
    monkeypatch.setattr(pack_reader, "_GROUP_TOKENS", 8192)
    lengths = np.random.default_rng(0).integers(1, max_length, 30_000 // max_length)
    ends = lengths.cumsum()
    store = open_tokens(np.split(np.arange(1, ends[-1] + 1), ends[:-1]), dtype)
    options = {"dtype": torch.int64, "labels_from": "tokens"} | ({"pad": -1} if view_name == "pack" else {"eos": -1})
    view = getattr(fl, view_name)(store, "tokens", 400, **options)
    assert compare_with_collation(view, batch_size=7)
    tokens, labels, positions, segments = view[:].values()
    assert tokens[tokens != -1].sort().values.tolist() == list(range(1, ends[-1] + 1))
    is_continued = (positions > 0) & (tokens != -1)
    assert torch.equal(tokens[is_continued], tokens.roll(1)[is_continued] + 1)
    assert not np.isin(tokens[is_continued] - 1, ends).any()
    assert torch.equal(labels, tokens.where(positions > 0, -100)) and (tokens[segments == 0] == -1).all()

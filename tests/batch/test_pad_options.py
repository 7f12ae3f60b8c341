import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

import feedline as fl
from tests.support.helpers import assert_same
from tests.views.helpers import compare_with_collation


def create_expected_batch(rows, pad):
    axis = pad.axis % rows[0].ndim
    width = max(row.shape[axis] for row in rows)
    width = pad.length or width + -width % pad.multiple_of
    padded, masks = [], []
    for row in rows:
        margins = (width - row.shape[axis], 0)[:: 1 if pad.side == "left" else -1]
        all_margins = [margins if index == axis else (0, 0) for index in range(row.ndim)]
        padded.append(np.pad(row.astype(np.int64) if pad.dtype else row, all_margins, constant_values=pad.value))
        masks.append(np.pad(np.ones(row.shape[axis], np.int64), margins))
    return {"x": torch.from_numpy(np.stack(padded)), "mask": torch.from_numpy(np.stack(masks))}


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=4),
    st.sampled_from([((None,), 0), ((None, 2), 0), ((3, None), -1), ((1, None, 2), 1)]),
    st.sampled_from([{}, {"length": 6}, {"length": 9000, "multiple_of": 4}, {"multiple_of": 4}]),
    st.sampled_from([{}, {"value": 7}, {"dtype": torch.int64}, {"value": -100, "dtype": torch.int64}]),
    st.sampled_from(["left", "right"]),
)
def test_length_mask_and_dtype_match_reference(lengths, layout, width_options, value_options, side):
    shape, axis = layout
    generator = np.random.default_rng(0)
    rows = [generator.integers(1, 65536, [size or length for size in shape], np.uint16) for length in lengths]
    pad = fl.Pad(side=side, mask="mask", axis=axis, **width_options, **value_options)
    expected = create_expected_batch(rows, pad)
    assert_same(fl.collate([{"x": row} for row in rows], pad=pad), expected)
    assert_same(fl.collate([{"x": torch.from_numpy(row)} for row in rows], pad={"x": pad}), expected)
    assert_same(list(fl.DataLoader(fl.open({"x": rows}), len(rows), pad=pad)), [expected])
    if not axis:
        assert_same(fl.collate(rows, ragged=[()]).padded(pad), expected["x"])


def create_utterances(lengths, token_dtype=np.uint16):
    return fl.open(
        {
            "audio": [np.full((3 * length, 2), length, np.float32) for length in lengths],
            "tokens": [np.arange(1, 8 - length, dtype=token_dtype) for length in lengths],
        }
    )


SPEECH_PAD = {
    "audio": fl.Pad(-1.0, "left", mask="audio_mask", sizes="audio_sizes"),
    "tokens": fl.Pad(-100, length=8, mask="token_mask", dtype=torch.int64),
}


@pytest.mark.parametrize("combine", [fl.concat, ConcatDataset, lambda stores: fl.mix(stores, [1, 2])])
def test_each_field_has_its_mask_in_views(combine):
    dataset = combine([create_utterances([1, 2, 3]), create_utterances([4, 5, 6, 1]).subset([3, 0, 1])])
    assert compare_with_collation(dataset, pad=SPEECH_PAD)
    for batch in fl.DataLoader(dataset, 4, shuffle=True, pad=SPEECH_PAD):
        assert batch["tokens"].shape[1] == 8 and batch["tokens"].dtype == torch.int64
        assert_same(batch["token_mask"], (batch["tokens"] != -100).long())
        assert_same(batch["audio_mask"], (batch["audio"][..., 0] != -1).long())


def test_masks_are_merged_from_sources_with_different_schemas():
    stores = [create_utterances([1, 2, 3]), create_utterances([4, 5, 6], np.int32)]
    assert compare_with_collation(ConcatDataset([stores[0], ConcatDataset(stores[1:])]), 4, pad=SPEECH_PAD)
    rows = fl.windows(fl.open({"x": np.arange(9)}), [0, 1])
    assert compare_with_collation(rows + fl.windows(rows.store, [0, 1, 2]), 5, pad=fl.Pad(9, "left", mask="mask"))


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_workers_deliver_masks(worker_type):
    store = create_utterances([1, 2, 3, 4, 5])
    expected = list(fl.DataLoader(list(store), 2, pad=SPEECH_PAD))
    assert_same(list(fl.DataLoader(store, 2, pad=SPEECH_PAD, num_workers=1, worker_type=worker_type)), expected)


def test_mask_covers_several_axes():
    samples = [{"image": torch.ones(3, 1, 3)}, {"image": torch.ones(3, 2, 1)}]
    batch = fl.collate(samples, pad=fl.Pad(mask="mask", axis=(1, 2), multiple_of=2))
    assert batch["image"].shape == (2, 3, 2, 4)
    assert_same(batch["mask"], batch["image"][:, 0].long())


@pytest.mark.parametrize(
    ("rows", "pad", "message"),
    [
        ([[1], [1, 2], [1, 2, 3]], fl.Pad(length=2), "sample 2 has length 3, which exceeds length=2"),
        ([np.ones(3)] * 2, fl.Pad(length=2), "has length 3, which exceeds length=2"),
        ([np.ones((2, 3)), np.ones((2, 4))], fl.Pad(mask="mask"), "pass axis=1"),
        ([np.ones((2, 3)), np.ones((2, 4))], fl.Pad(length=9), "pass axis=1"),
        ([[[1], [2, 3]], [[4]]], fl.Pad(mask="mask"), "without sizes, length or mask"),
        ([[1], [1, 2]], fl.Pad(axis=1, mask="mask"), "axis=1 is out of range"),
        ([[1], [1, 2]], fl.Pad(length=6, multiple_of=4), "conflicts with multiple_of=4"),
        ([[1], [1, 2]], fl.Pad(mask="x"), "mask='x' of the field 'x' collides"),
        ([[1], [1, 300]], fl.Pad(dtype=torch.uint8), "cannot represent all values"),
        ([[1.0], [1.0, 2.0]], fl.Pad(dtype=torch.int64), "cannot represent a field of torch.float64"),
    ],
)
def test_invalid_padding_raises(rows, pad, message):
    samples = [{"x": row} for row in rows]
    for dataset in (samples, fl.open({"x": rows})):
        with pytest.raises(ValueError, match=message):
            list(fl.DataLoader(dataset, len(rows), pad=pad))


@pytest.mark.parametrize("options", [{"length": 0}, {"length": 2.5}, {"mask": True}, {"axis": ()}, {"dtype": "int64"}])
def test_invalid_pad_options_raise(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        fl.Pad(**options)

"""`store.to(device)`. The CPU shows the values, and the meta device that none is read back."""

import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.device.sources import create_documents, create_images, create_table
from tests.support.helpers import assert_same, take_batches

DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)]


def describe_leaves(batches):
    return fl.tree_map(
        lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf,
        [
            {key: vars(leaf) if isinstance(leaf, fl.Ragged) else leaf for key, leaf in batch.items()}
            for batch in batches
        ],
    )


def check_epochs(view, host_view, device, **options):
    loader, host_loader = (
        fl.DataLoader(each, shuffle=True, seed=0, **{"batch_size": 7} | options) for each in (view, host_view)
    )
    for _ in range(2):
        actual, expected = list(loader), list(host_loader)
        if device == "meta":
            assert describe_leaves(actual) == describe_leaves(expected)
        else:
            assert_same(fl.to_device(actual, "cpu"), expected)
        fl.tree_map(
            lambda leaf: not isinstance(leaf, torch.Tensor) or leaf.device.type == device or pytest.fail(), actual[-1]
        )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    samples = [
        {
            "id": index,
            "name": str(index),
            "tokens": np.arange(index % 9, dtype=np.uint16) + 60_000,
            "frames": torch.full((index % 4, 2), index / 8, dtype=torch.bfloat16),
            "pair": (torch.tensor([index % 2 == 0, True]), index * 1j),
            "mel": np.full((2, 1 + index % 3), index, np.float32),
        }
        for index in range(50)
    ]
    return fl.write(tmp_path_factory.mktemp("store"), samples)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad": 3, "shard": (1, 3)},
        {
            "pad": {
                "tokens": fl.Pad(-1, "left", 4, "sizes", mask="mask", dtype=torch.int64),
                "frames": fl.Pad(0.5, sizes="n"),
            }
        },
        {
            "pad": {
                "tokens": fl.Pad(65_535, length=9),
                "frames": fl.Pad(multiple_of=(2, 3)),
                "mel": fl.Pad(axis=1, mask="m"),
            }
        },
        {"pad": 0, "batch_size": 1, "max_tokens": 30, "length": "tokens"},
        {"as_list": ["tokens", "pair"], "transform": dict},
    ],
)
def test_batches_equal_those_of_the_host(store, device, options):
    check_epochs(store.to(device), store, device, **options)


COMPOSITIONS = {
    "subset": lambda store, move: move(store.subset([9, 3, 3, 40])),
    "subset after": lambda store, move: move(store).subset(slice(5, 30)),
    "filter after": lambda store, move: move(store).filter(pc.field("id") > 20).select(["id", "tokens"]),
    "concat": lambda store, move: move(store + store.subset(slice(9))),
    "mix": lambda store, move: move(fl.mix([store, store.subset(slice(9))], [1, 1])),
    "mix after": lambda store, move: fl.mix([move(store), move(store.subset(slice(9)))], [1, 1]),
    "pack": lambda store, move: move(fl.pack(store.select("tokens"), "tokens", 16)),
    "windows": lambda store, move: move(fl.windows(store.select("id"), [0, 1, 2])),
    "pickle": lambda store, move: pickle.loads(pickle.dumps(move(store))),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_view_composes(store, name, pad, device):
    compose = COMPOSITIONS[name]
    check_epochs(compose(store, lambda view: view.to(device)), compose(store, lambda view: view), device, pad=pad)


@given(
    st.lists(st.integers(0, 5), min_size=2, max_size=12), st.integers(1, 5), st.sampled_from([None, "left", "right"])
)
def test_any_lengths_match_the_host(lengths, batch_size, side):
    store = fl.open({"x": [np.full(length, index, np.float32) for index, length in enumerate(lengths)]})
    check_epochs(store.to("cpu"), store, "cpu", batch_size=batch_size, pad=side and fl.Pad(-1, side))


@pytest.mark.parametrize("device", ["cpu", DEVICES[-1]])
def test_batches_are_independent_and_resume_from_a_host_state(device):
    store = create_table()
    view, host_loader = store.to(device), fl.DataLoader(store, 8, shuffle=True, seed=1)
    for batch in (*fl.DataLoader(view, 8), view[3], view[[1, 2]]):
        assert batch["x"].zero_().untyped_storage().nbytes() == batch["x"].nbytes
    iterator, loader = iter(host_loader), fl.DataLoader(view, 8, shuffle=True, device=device)
    take_batches(iterator, 5)
    loader.load_state_dict(host_loader.state_dict())
    assert_same(fl.to_device(list(loader), "cpu"), list(iterator))


def test_store_that_does_not_fit_is_refused_with_both_sizes(monkeypatch):
    monkeypatch.setattr("feedline.views.device.get_free_bytes", lambda device: 7000)
    with pytest.raises(torch.OutOfMemoryError, match="take 7,800 bytes, but meta has 7,000 bytes free"):
        create_table().to("meta")


def test_unsupported_uses_are_named():
    with pytest.raises(TypeError, match="changes in each epoch"):
        create_images().to("meta")
    with pytest.raises(TypeError, match="runs Python code"):
        create_table().map(dict).to("meta")
    with pytest.raises(ValueError, match="num_workers must be 0"):
        iter(fl.DataLoader(create_table().to("meta"), num_workers=1))
    with pytest.raises(ValueError, match="exceeds length=4"):
        list(fl.DataLoader(create_documents().to("meta"), 4, pad=fl.Pad(length=4)))

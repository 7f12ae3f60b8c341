"""Every view gives the same samples under `BlockShuffle`, also over a store whose blocks are not mapped."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import StackDataset

import feedline as fl

ROW_COUNT = 120

VIEWS = {
    "empty": lambda store: store.subset([]),
    "repeated rows": lambda store: store.subset([7, 100, 7, 3]) + store.subset([]) + store,
    "map": lambda store: store.select("id").map(dict),
    "stack dataset": lambda store: StackDataset(left=store.select("id"), right=torch.arange(ROW_COUNT)),
    "chunk": lambda store: fl.chunk(store, "tokens", 7),
    "chunk longer than a block": lambda store: fl.chunk(store, "tokens", 300, eos=0),
    "chunk of reversed rows": lambda store: fl.chunk(store.subset(slice(None, None, -1)), "tokens", 7),
    "pack": lambda store: fl.pack(store, "tokens", 7),
    "windows": lambda store: fl.windows(store.select(["id", "episode"]), [-2, 0, 9], episode="episode"),
    "clamped windows": lambda store: fl.windows(store.select("id"), [-30, 40], boundary="repeat"),
    "mix of images": lambda store: fl.mix([store.decode_images("image", size=2) for _ in range(2)], [1, 2]),
    "mix of chunks and packs": lambda store: fl.mix(
        [fl.chunk(store, "tokens", 7), fl.pack(store, "tokens", 7)], [1, 2]
    ),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    Image.new("RGB", (2, 2)).save(encoded := io.BytesIO(), "PNG")
    samples = [
        {"id": i, "episode": i // 25, "tokens": np.full(i * i % 19, i), "text": str(i), "image": encoded.getvalue()}
        for i in range(ROW_COUNT)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("feedline.storage.blocks.BLOCK_BYTES", 4000)
        fl.write(path := tmp_path_factory.mktemp("blocks") / "store", samples, compression="zstd")
    return path


def describe_samples(loaders):
    batches = [batch for loader in loaders for batch in loader]
    return sorted(repr(fl.to_list(batch)) for batch in batches)


@pytest.mark.parametrize("name", VIEWS)
def test_view_has_same_samples_under_block_shuffle(directory, tmp_path, name):
    store = fl.open(directory, cache_dir=tmp_path)
    assert len(store.get_blocks()) > 8
    view, options = VIEWS[name](store), {"remainder": "uneven", "pad": 0 if name.endswith(("rows", "images")) else None}
    shuffled = [fl.DataLoader(view, 1, fl.BlockShuffle(6000), shard=(rank, 2), **options) for rank in range(2)]
    assert describe_samples(shuffled) == describe_samples([fl.DataLoader(view, 1, **options)])


@pytest.mark.parametrize("overflow", ["split", "truncate"])
@pytest.mark.filterwarnings("ignore:pack with overflow")
def test_pack_of_remote_store_has_same_segments_within_blocks(directory, tmp_path, monkeypatch, overflow):
    def list_segments(view):
        rows = view[:]
        pairs = zip(rows["tokens"], rows["segment_ids"])
        return sorted(tokens[ids == each].tolist() for tokens, ids in pairs for each in ids[ids > 0].unique())

    store = fl.open(directory, cache_dir=tmp_path).subset(np.random.default_rng(0).permutation(ROW_COUNT))
    expected = list_segments(fl.pack(store, "tokens", 7, overflow=overflow))
    monkeypatch.setattr(fl.Store, "is_remote", True)
    monkeypatch.setattr("feedline.views.pack_blocks._MIN_GROUP_ROWS", 1)
    monkeypatch.setattr("feedline.views.pack_plan._MAX_UNCACHED_SEGMENTS", 60)
    view = pickle.loads(pickle.dumps(fl.pack(store, "tokens", 7, overflow=overflow)))
    assert list_segments(view) == expected
    rows = view[:]
    assert view.count_tokens(np.arange(len(view))).tolist() == (rows["segment_ids"] > 0).sum(1).tolist()
    for tokens, ids in zip(rows["tokens"], rows["segment_ids"]):
        assert len(set(store.source.block_offsets.searchsorted(tokens[ids > 0].numpy(), "right"))) == 1

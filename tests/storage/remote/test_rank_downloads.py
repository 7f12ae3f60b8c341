"""What each rank downloads, counted by the proxy. Every rank has a cache of its own, as on a node of its own."""

import io
import itertools

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from PIL import Image

import feedline as fl

ROW_COUNT, WORLD_SIZE = 6000, 3


def create_documents(first_id):
    """Each token is the id of its document."""
    lengths = np.random.default_rng(first_id).integers(20, 230, ROW_COUNT)
    for index, length in enumerate(lengths.tolist(), first_id):
        yield {"id": index, "tokens": np.full(length, index, np.int64)}


def write_small_blocks(minio, directory, samples):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("feedline.storage.blocks.BLOCK_BYTES", 100_000)
        store = fl.write(directory, samples)
    minio.upload_directory(directory, url := f"s3://test/{directory.name}")
    return url, store


@pytest.fixture(scope="module")
def stores(minio_server, tmp_path_factory):
    """The URL and the local copy of two stores."""
    directories = [tmp_path_factory.mktemp("documents") for _ in range(2)]
    return [
        write_small_blocks(minio_server, directory, create_documents(index * ROW_COUNT))
        for index, directory in enumerate(directories)
    ]


@pytest.fixture
def open_stores(stores, proxy, tmp_path):
    cache_directories = (tmp_path / str(index) for index in itertools.count())

    def open_with_new_cache(**options):
        options |= {"storage_options": proxy.storage_options, "cache_dir": next(cache_directories)}
        return [fl.open(url, **options) for url, _ in stores]

    return open_with_new_cache


def get_token_ids(batch):
    tokens = batch["tokens"]
    return tokens.values if isinstance(tokens, fl.Ragged) else tokens[batch["segment_ids"] > 0]


def pack_tokens(store):
    return fl.pack(store, "tokens", 100)


def mix_packs(*stores):
    views = list(map(pack_tokens, stores))
    return fl.mix(views, list(map(len, views)))


slow = pytest.mark.slow
CASES = {
    "store": (lambda first, second: first, {}, ()),
    "unshuffled": (lambda first, second: first, {"shuffle": False}, slow),
    "max_tokens": (lambda first, second: first, {"max_tokens": 4000, "length": "tokens", "batch_size": 1}, slow),
    "pack": (lambda first, second: pack_tokens(first), {}, slow),
    "chunk": (lambda first, second: fl.chunk(first, "tokens", 100), {}, slow),
    "mix": (lambda first, second: fl.mix([first, second], [1, 1]), {}, slow),
    "mix of packs": (mix_packs, {}, slow),
    "filter": (lambda first, second: first.filter(pc.field("id") >= 0), {}, slow),
    "concat": (lambda first, second: first + second, {}, slow),
    "random split": (lambda first, second: torch.utils.data.random_split(first, [ROW_COUNT, 0])[0], {}, slow),
    "workers": (lambda first, second: first, {"num_workers": 2}, slow),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=case[2]) for name, case in CASES.items()])
def test_rank_downloads_its_share(stores, open_stores, proxy, monkeypatch, name):
    monkeypatch.setattr("feedline.views.mix_blocks._BLOCK_BYTES", 4096)
    create_view, options, _ = CASES[name]
    used_stores = [store for _, store in stores[: 2 if name.startswith(("mix", "concat")) else 1]]
    share_bytes = sum(store.source.entry.files.byte_count for store in used_stores) / WORLD_SIZE
    options = {"batch_size": 64, "shuffle": fl.BlockShuffle(1 << 19)} | options
    batches = []
    for rank in range(WORLD_SIZE):
        torch.manual_seed(0)
        proxy.reset_counters()
        loader = fl.DataLoader(create_view(*open_stores(cache_bytes=3 << 19)), shard=(rank, WORLD_SIZE), **options)
        for batch in loader:
            batches.append(get_token_ids(batch))
            state = loader.state_dict() if len(batches) % 20 == 0 else None  # a mix then counts every rank's tokens
        assert 0.8 * share_bytes < proxy.response_bytes <= 1.25 * share_bytes, state
    expected = torch.cat([store[:]["tokens"].values for store in used_stores])
    assert torch.equal(torch.cat(batches).bincount(), expected.bincount())


@slow
def test_resume_on_fewer_ranks_downloads_only_the_rest(stores, open_stores, proxy):
    def create_loader(rank, world_size, batch_size):
        return fl.DataLoader(open_stores()[0], batch_size, fl.BlockShuffle(1 << 18), shard=(rank, world_size))

    ids = []
    for rank in range(4):
        loader = create_loader(rank, 4, 50)
        ids += [batch["id"] for batch in itertools.islice(loader, 15)]
    state = loader.state_dict()
    loader.close()
    for rank in range(3):
        proxy.reset_counters()
        loader = create_loader(rank, 3, 64)
        loader.load_state_dict(state)
        ids += [batch["id"] for batch in loader]
        assert proxy.response_bytes < 1.5 * stores[0][1].source.entry.files.byte_count / 2 / 3
    assert torch.cat(ids).sort().values.tolist() == list(range(ROW_COUNT))


def test_remote_store_has_order_of_local_block_shuffle(stores, open_stores):
    remote, local = open_stores()[0], stores[0][1]
    for create_view in (lambda store: store, lambda store: fl.windows(store.select("id"), [-1, 0, 2])):
        actual = fl.DataLoader(create_view(remote), 500, shuffle=True, seed=1)
        expected = fl.DataLoader(create_view(local), 500, shuffle=fl.BlockShuffle(), seed=1)
        assert fl.equal(list(actual), list(expected))


def test_cache_smaller_than_window_names_both(open_stores):
    with pytest.raises(OSError, match=r"cache_bytes.*window_bytes"):
        list(fl.DataLoader(open_stores(cache_bytes=1 << 20)[0], 64, shuffle=True))


def test_ranks_draw_different_crops(minio, tmp_path):
    encoded = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8)).save(encoded, "PNG")
    url, _ = write_small_blocks(minio, tmp_path / "images", [{"id": i, "image": encoded.getvalue()} for i in range(24)])
    view = fl.open(url, cache_dir=tmp_path / "cache").decode_images("image", size=8, crop="random")
    batches = [batch for rank in range(2) for batch in fl.DataLoader(view, 4, True, shard=(rank, 2), seed=0)]
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(24))
    assert len(torch.cat([batch["image"] for batch in batches]).unique(dim=0)) == 24

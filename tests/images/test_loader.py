import gc
import os
import pickle
import threading
import weakref

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler, Subset

import feedline as fl
from benchmarks.photographs import MEAN, STD, convert_to_tensor, decode_with_pillow
from feedline.images import column
from tests.images.helpers import compute_difference, create_files, crop_with_pillow, open_files, split_batches
from tests.support.helpers import wait_until

FILES = create_files()
AUGMENTATION = {"size": 16, "crop": "random", "flip": True, "crop_key": "crop"}


@pytest.fixture(autouse=True)
def use_all_threads(monkeypatch):
    monkeypatch.setattr(column, "_MAX_TINY_FILE_BYTES", 0)


def augment_images(store=None, **options):
    return (open_files(FILES) if store is None else store).decode_images("image", **AUGMENTATION | options)


def check_samples(samples):
    assert samples
    for sample in samples:
        assert (
            compute_difference(sample["image"], crop_with_pillow(FILES[sample["label"]], sample["crop"], (16, 16)))
            < 0.5
        )


def get_crops(samples):
    return [tuple(value.item() for value in sample["crop"].values()) for sample in samples]


@pytest.mark.parametrize(
    ("num_threads", "options"),
    [
        (1, {}),
        (5, {"batch_size": 7}),
        (None, {"num_workers": 2}),
        (None, {"num_workers": 2, "worker_type": "thread"}),
        (None, {"transform": dict, "on_error": "skip"}),
    ],
)
def test_samples_depend_only_on_seed_epoch_and_position(num_threads, options):
    expected_loader = fl.DataLoader(augment_images(), 4, shuffle=True, seed=3)
    loader = fl.DataLoader(augment_images(num_threads=num_threads), shuffle=True, seed=3, **{"batch_size": 4} | options)
    for _ in range(2):
        assert fl.equal(split_batches(loader), split_batches(expected_loader))


@pytest.mark.parametrize(
    "options", [{}, {"sampler": DistributedSampler(FILES, 1, 0, False)}, {"collate_fn": fl.collate}]
)
def test_crops_differ_between_positions_epochs_and_runs(options):
    view = augment_images(open_files(FILES[:1] * len(FILES)))
    loader, other_loader = (fl.DataLoader(view, 4, **options) for _ in range(2))
    crops = [crop for each in (loader, loader, other_loader) for crop in get_crops(split_batches(each))]
    assert len(set(crops)) > 0.95 * len(crops)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": DistributedSampler(FILES, 2, 1)}])
def test_resume_gives_the_same_images(options):
    loader = fl.DataLoader(augment_images(), 4, **options)
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader])
    for step, state in enumerate(states[:-1], 1):
        resumed = fl.DataLoader(augment_images(), 4, **options)
        resumed.load_state_dict(state)
        assert fl.equal(list(resumed), list(batches[step:]))


def test_ranks_together_get_the_images_of_one_rank():
    def read_samples(shard):
        return split_batches(fl.DataLoader(augment_images(), 4, shuffle=True, seed=0, shard=shard))

    by_label = {"key": lambda sample: sample["label"]}
    assert fl.equal(
        sorted(read_samples((0, 2)) + read_samples((1, 2)), **by_label), sorted(read_samples((0, 1)), **by_label)
    )


COMPOSITIONS = {
    "concat": lambda first, second: augment_images(first) + augment_images(second, flip=False),
    "torch": lambda first, second: Subset(ConcatDataset([augment_images(first), augment_images(second)]), range(24)),
    "mix": lambda first, second: fl.mix([augment_images(first), augment_images(second)], [1, 1]),
    "of a mix": lambda first, second: augment_images(fl.mix([first, second], [1, 1])),
    "filter": lambda first, second: augment_images(first + second).filter(pc.field("label") >= 0),
    "function filter": lambda first, second: augment_images(first + second).filter(lambda b: b["label"] >= 0),
    "select": lambda first, second: augment_images(first + second).select(["label", "image", "crop"]),
    "pickle": lambda first, second: pickle.loads(pickle.dumps(augment_images(first + second))),
}
PER_SAMPLE_COMPOSITIONS = {
    "map": lambda first, second: augment_images(first + second).map(dict),
    "of a map": lambda first, second: augment_images((first + second).map(dict)),
}


@pytest.mark.parametrize("name", COMPOSITIONS | PER_SAMPLE_COMPOSITIONS)
def test_view_composes(name, monkeypatch):
    store = open_files(FILES)
    view = (COMPOSITIONS | PER_SAMPLE_COMPOSITIONS)[name](store.subset(slice(12)), store.subset(slice(12, None)))
    check_samples([view[5], *split_batches(torch.utils.data.DataLoader(view, 12))])
    if name in COMPOSITIONS:
        monkeypatch.setattr(column._PendingImages, "get_row_fields", None)
    samples = split_batches(fl.DataLoader(view, 5, shuffle=True, pad=0))
    check_samples(samples)
    assert sorted(sample["label"] for sample in samples) == list(range(len(FILES)))


def test_schema_describes_the_result_and_writing_it_stores_arrays(tmp_path):
    view = open_files(FILES).decode_images("image", size=(8, 12), crop_key="crop")
    assert (view.schema["image"].shape, view.schema["image"].dtype) == ((3, 8, 12), torch.uint8)
    assert fl.equal(fl.write(tmp_path, view)[:], view[:])
    assert list(view.select("label")[0]) == ["label"] and list(view.select("image")[:2]) == ["image"]


def test_whole_images_are_listed_or_padded(tmp_path):
    view, expected = (
        open_files(FILES[:3]).decode_images("image"),
        [convert_to_tensor(decode_with_pillow(data)) for data in FILES[:3]],
    )
    assert fl.equal(next(iter(fl.DataLoader(view, 3)))["image"], expected)
    assert fl.equal(fl.write(tmp_path, view)[:]["image"], expected)
    pad = {"image": fl.Pad(7, multiple_of=(1, 32, 32), sizes="sizes")}
    batch, expected_batch = (
        next(iter(fl.DataLoader(view, 3, pad=pad))),
        fl.collate(view.__getitems__(range(3)), pad=pad),
    )
    assert fl.equal(batch, expected_batch) and batch["image"].shape == (3, 3, 96, 64)


def test_nested_tuple_and_paired_fields(tmp_path):
    store = fl.write(tmp_path, [({"input": data, "target": data}, data) for data in FILES])
    view = store
    for field in ((0, "input"), (0, "target"), 1):
        view = view.decode_images(field, size=8, crop="random", flip=True)
    for pair, third in (view[3], *fl.DataLoader(view, 8)):
        assert torch.equal(pair["input"], pair["target"]) and torch.equal(pair["input"], third)


@pytest.mark.parametrize("form", ["paths", "Hugging Face bytes", "Hugging Face paths"])
def test_files_are_decoded_from_paths_and_records(form, tmp_path):
    import datasets

    paths = [str(tmp_path / f"{index}.JPEG") for index in range(len(FILES))]
    for path, data in zip(paths, FILES):
        with open(path, "wb") as file:
            file.write(data)
    source = {"image": FILES if form.endswith("bytes") else paths, "label": list(range(len(FILES)))}
    if form != "paths":
        source = datasets.Dataset.from_dict(source).cast_column("image", datasets.Image())
    check_samples(split_batches(fl.DataLoader(augment_images(fl.open(source)), 8)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"collate_fn": fl.collate}])
def test_corrupt_images_raise_in_their_turn_or_are_skipped(options):
    bad_indices = [5, 8, 9, 10, 11, 23]
    files = [(data[:300] if index % 2 else None) if index in bad_indices else data for index, data in enumerate(FILES)]
    view = augment_images(open_files(files))
    iterator = iter(fl.DataLoader(view, 4, **options))
    assert next(iterator)["label"].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="at index 5 cannot be decoded"):
        next(iterator)
    loader = fl.DataLoader(view, 4, seed=0, on_error="skip", index_key="index", **options)
    samples = split_batches(loader)
    assert loader.stats()["skipped"] == len(bad_indices)
    assert [sample.pop("index") for sample in samples] == sorted(set(range(24)) - set(bad_indices))
    check_samples(samples)
    if "collate_fn" not in options:  # the other samples keep their crops
        expected = split_batches(fl.DataLoader(augment_images(), 4, seed=0))
        assert fl.equal(samples, [expected[sample["label"]] for sample in samples])


def test_next_batches_are_decoded_during_the_step_and_released_after_a_break(monkeypatch):
    thread_settings, open_image = [], column.open_image

    def record_thread(data):
        thread_settings.append((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        return open_image(data)

    monkeypatch.setattr(column, "open_image", record_thread)
    thread_count, iterator = torch.get_num_threads(), iter(fl.DataLoader(augment_images(num_threads=3), 2))
    batches = [next(iterator), next(iterator)]
    wait_until(lambda: len(thread_settings) == 8)
    assert set(thread_settings) == {(False, 1)} and torch.get_num_threads() == thread_count
    check_samples(split_batches(batches))
    pending = [weakref.ref(each) for each in gc.get_objects() if type(each) is column._PendingImages]
    del iterator
    assert pending
    wait_until(lambda: not any(reference() for reference in pending))


def test_large_batches_reuse_memory_only_once_unreferenced():
    loader = fl.DataLoader(augment_images(open_files(FILES * 2), size=128, mean=MEAN, std=STD), 2, seed=0)
    kept = [(batch["image"][0], batch["image"][0].clone()) for batch in loader]
    assert all(torch.equal(*pair) for pair in kept)
    assert len({batch["image"].data_ptr() for batch in loader}) <= 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "picture"}, "no field"),
        ({"field": "label"}, "has type int64"),
        ({"size": 0}, "size must be a positive integer"),
        ({"size": (1, 2, 3)}, "size must be an integer or"),
        ({"crop": "random"}, "requires size"),
        ({"crop": "top"}, "crop must be"),
        ({"size": 8, "crop": "random", "resize": 9}, "omit resize"),
        ({"size": 8, "resize": 7}, "at least size"),
        ({"flip": 0.5}, "flip must be"),
        ({"scale": (1, 0.5)}, "scale must be"),
        ({"ratio": (0, 1)}, "ratio must be"),
        ({"mean": MEAN}, "together"),
        ({"mean": np.multiply(MEAN, 255), "std": STD}, "from 0 to 1"),
        ({"mean": MEAN, "std": 0}, "std must be"),
        ({"mean": MEAN, "std": STD, "dtype": torch.uint8}, "dtype must be"),
        ({"crop_key": "label"}, "must be a new key"),
        ({"num_threads": 0}, "num_threads must be"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        open_files(FILES[:1]).decode_images(**{"field": "image"} | options)


@pytest.mark.parametrize(
    ("own_count", "launcher_count", "quota", "rank_count", "expected"),
    [(64, 64, "max 100000", 8, 8), (8, 64, "max 100000", 8, 8), (64, 64, "1600000 100000", 4, 4), (2, 2, "", 8, 1)],
)
def test_ranks_share_the_cores(own_count, launcher_count, quota, rank_count, expected, monkeypatch, tmp_path):
    from feedline.execution import cores

    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "_CGROUP_QUOTA_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher_count if pid else own_count))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert cores.get_core_share() == expected

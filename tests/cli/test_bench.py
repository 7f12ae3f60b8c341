from pathlib import Path

import pytest

import feedline as fl
from feedline.cli import bench
from tests.cli.helpers import encode_image

MODULE_SOURCE = """
import itertools, torch

def create_pairs():
    return torch.utils.data.TensorDataset(torch.rand(50, 3), torch.arange(50))

class InfiniteDataset(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.count()

create_iterator = lambda: iter([1])
create_empty_list = list
"""
FAST_OPTIONS = "--seconds", 0.02, "--batch-size", 8


@pytest.fixture(autouse=True)
def factory_module(cli):
    Path("user_module.py").write_text(MODULE_SOURCE)


def test_both_loaders_run_at_each_worker_count(cli):
    result = cli.get_json("bench", "user_module:create_pairs", "--workers", 1, "--workers", 0, *FAST_OPTIONS)
    runs = [(run["loader"], run["workers"]) for run in result["runs"]]
    assert runs == [("feedline", 0), ("torch", 0), ("feedline", 1), ("torch", 1)]
    assert (result["samples"], result["torch_collate"]) == (50, "default_collate")
    assert sum(result["time_shares"].values()) == pytest.approx(1)


def test_torch_loader_uses_feedline_collate_fn_for_variable_length_fields(cli):
    fl.write(
        "store",
        [{"tokens": [1] * length, "note": "a" if length % 2 else None} for length in range(1, 30)],
        split="only",
    )
    assert "used feedline's collate_fn" in cli.get_stdout("bench", "store", "--workers", 0, *FAST_OPTIONS)


def test_infinite_dataset_stops_at_time_limit(cli):
    result = cli.get_json("bench", "user_module:InfiniteDataset", *FAST_OPTIONS)
    assert [(run["workers"], run["whole_epoch"]) for run in result["runs"]] == [(0, False)] * 2


def test_smallest_worker_count_within_tolerance_is_best(cli, monkeypatch):
    throughputs = iter([50, 10, 98, 49, 100, 20])
    monkeypatch.setattr(
        bench._Benchmark,
        "measure_throughput",
        lambda *_: {"samples_per_second": next(throughputs), "whole_epoch": True},
    )
    text = cli.get_stdout(
        "bench", "user_module:create_pairs", "--workers", 0, "--workers", 1, "--workers", 2, *FAST_OPTIONS
    )
    assert "Best: num_workers=1, at 2.0x torch's best" in text


def test_iterator_and_empty_dataset_are_rejected(cli):
    assert "not a Dataset" in cli.get_error("bench", "user_module:create_iterator")
    assert "no samples" in cli.get_error("bench", "user_module:create_empty_list")


def test_bench_decodes_an_image_field_in_both_loaders(cli):
    from feedline.cli.image_bench import create_image_datasets

    store = fl.write("store", [{"image": {"bytes": encode_image("red"), "path": None}, "label": 1}] * 8)
    arguments = "bench", "store", "--workers", "0", "--seconds", "0.01", "--image-size", "12"
    assert cli.get_json(*arguments)["image_size"] == 12
    assert cli.get_json(*arguments, "--as-list", "image")["image_size"] is None
    view, pillow_dataset = create_image_datasets(store, ("image", "bytes"), 12)
    assert view[0]["image"].shape == (3, 12, 12) and view[0]["image"].allclose(pillow_dataset[0]["image"])

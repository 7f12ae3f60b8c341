"""`feedline bench`."""

import contextlib
import dataclasses
import functools
import statistics
import warnings
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

import torch.utils.data

from feedline.cli.factories import is_factory_reference, load_factory_dataset
from feedline.cli.fields import parse_field_name
from feedline.cli.image_bench import create_image_datasets
from feedline.cli.image_fields import find_image_field
from feedline.cli.terminal import Printer, format_count, show_progress
from feedline.execution.affinity import count_cores
from feedline.loader.data_loader import DataLoader
from feedline.storage.errors import InputError
from feedline.storage.opening import open_in_place
from feedline.storage.readers.objects import select_split
from feedline.storage.readers.samples import is_map_style
from feedline.storage.remote.client import StorageOptions, is_url, parse_location
from feedline.storage.store import Store

# Short epochs are repeated until the measurement has lasted this long.
_MIN_MEASUREMENT_SECONDS = 0.25
# Workers use memory, so the best count is the smallest that reaches this fraction of the highest throughput.
_MIN_THROUGHPUT_FRACTION = 0.95
_STAGES = "fetch", "collate"


@dataclasses.dataclass
class _Benchmark:
    dataset: Any
    torch_dataset: Any
    batch_size: int
    time_limit_seconds: float
    as_list: list[Any]

    def _get_loader_options(self, worker_count: int) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "shuffle": is_map_style(self.dataset),
            "num_workers": worker_count,
            "persistent_workers": worker_count > 0,
        }

    def create_feedline_loader(self, worker_count: int) -> DataLoader[Any]:
        return DataLoader(self.dataset, seed=0, pad=0, as_list=self.as_list, **self._get_loader_options(worker_count))

    def create_torch_loader(self, worker_count: int, collate_fn: Any = None) -> Iterable[Any]:
        options = self._get_loader_options(worker_count)
        return torch.utils.data.DataLoader(self.torch_dataset, collate_fn=collate_fn, **options)

    @functools.cached_property
    def dataset_size(self) -> int:
        return len(self.dataset) if is_map_style(self.dataset) else sum(1 for _ in self.dataset)

    def time_epoch(self, loader: Iterable[Any]) -> tuple[float, bool]:
        """Return the samples per second, and whether the epoch completed within `time_limit_seconds`."""
        start_time, batch_count, is_complete = perf_counter(), 0, True
        for _ in loader:
            batch_count += 1
            if perf_counter() - start_time > self.time_limit_seconds:
                is_complete = False
                break
        elapsed_seconds = perf_counter() - start_time
        sample_count = batch_count * self.batch_size
        if is_complete or is_map_style(self.dataset):
            sample_count = min(sample_count, self.dataset_size)
        if not sample_count:
            raise InputError("there are no samples to load")
        return sample_count / elapsed_seconds, is_complete

    def measure_throughput(self, loader: Iterable[Any]) -> dict[str, Any]:
        next(iter(loader), None)  # excludes worker startup, which occurs once per training job
        start_time, epochs = perf_counter(), [self.time_epoch(loader)]
        while perf_counter() - start_time < min(_MIN_MEASUREMENT_SECONDS, self.time_limit_seconds):
            epochs.append(self.time_epoch(loader))
        throughputs, completion_flags = zip(*epochs)
        return {"samples_per_second": statistics.median(throughputs), "whole_epoch": all(completion_flags)}


def run_bench(
    source: str,
    split: str | None,
    batch_size: int,
    worker_counts: Sequence[int],
    time_limit_seconds: float,
    as_list: Sequence[str],
    *,
    image_size: int,
    storage_options: StorageOptions,
) -> dict[str, Any]:
    dataset = torch_dataset = _load_dataset(source, split, storage_options)
    listed_paths = list(map(parse_field_name, as_list))
    has_fields = isinstance(dataset, Store) and not dataset.has_transforms
    image_path = find_image_field(dataset, includes_arrays=False) if has_fields else None
    if image_path and not {image_path, image_path[:-1]} & set(listed_paths):
        dataset, torch_dataset = create_image_datasets(dataset, image_path, image_size)
    benchmark = _Benchmark(dataset, torch_dataset, batch_size, time_limit_seconds, listed_paths)
    worker_counts = sorted(set(worker_counts)) or _get_default_worker_counts(dataset)
    runs = []
    with show_progress("Warming up", 2 * len(worker_counts)) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        time_fractions, collate_fn = _run_warmup(benchmark)
        for worker_count in worker_counts:
            progress.title = f"Timing {format_count(worker_count, 'worker')}"
            with contextlib.closing(benchmark.create_feedline_loader(worker_count)) as loader:
                measurement = benchmark.measure_throughput(loader)
            runs.append({"loader": "feedline", "workers": worker_count, **measurement})
            progress.increment_completed()
            measurement = benchmark.measure_throughput(benchmark.create_torch_loader(worker_count, collate_fn))
            runs.append({"loader": "torch", "workers": worker_count, **measurement})
            progress.increment_completed()
    feedline_runs, torch_runs = runs[::2], runs[1::2]
    min_throughput = _MIN_THROUGHPUT_FRACTION * max(run["samples_per_second"] for run in feedline_runs)
    best_run = next(run for run in feedline_runs if run["samples_per_second"] >= min_throughput)
    return {
        "source": str(parse_location(source)) if is_url(source) else source,
        "samples": len(dataset) if is_map_style(dataset) else None,
        "batch_size": batch_size,
        "image_size": None if dataset is torch_dataset else image_size,
        "runs": runs,
        "best_workers": best_run["workers"],
        "speedup": best_run["samples_per_second"] / max(run["samples_per_second"] for run in torch_runs),
        "time_shares": time_fractions,
        "torch_collate": "default_collate" if collate_fn is None else "feedline",
    }


def _load_dataset(source: str, split: str | None, storage_options: StorageOptions) -> Any:
    dataset = (
        load_factory_dataset(source)
        if is_factory_reference(source)
        else open_in_place(parse_location(source, storage_options), split)
    )
    if isinstance(dataset, Store):
        dataset = select_split(dataset, split or "train")
    if not is_map_style(dataset) and not isinstance(dataset, torch.utils.data.IterableDataset):
        raise InputError(
            f"{source} returned an iterable that is not a Dataset, so it cannot be read for several epochs"
        )
    if is_map_style(dataset) and not len(dataset):
        raise InputError("there are no samples to load")
    return dataset


def _get_default_worker_counts(dataset: Any) -> list[int]:
    if not is_map_style(dataset):
        return [0]  # unless the dataset shards itself, each worker would yield every sample
    core_count = count_cores()
    return sorted({0, min(core_count, 16), *(count for count in (1, 2, 4, 8) if count < core_count)})


def _run_warmup(benchmark: _Benchmark) -> tuple[dict[str, float], Any]:
    """Warm the page cache. Return each stage's fraction of the time, and a `collate_fn` if torch's loader needs one."""
    with contextlib.closing(benchmark.create_feedline_loader(0)) as loader:
        benchmark.time_epoch(loader)
        cold_stats = loader.stats()
        benchmark.time_epoch(loader)
        seconds = {key: value - cold_stats[key] for key, value in loader.stats().items() if key.endswith("_seconds")}
    stage_seconds = {stage: seconds[f"{stage}_seconds"] for stage in _STAGES}
    stage_seconds["other"] = max(seconds["wait_seconds"] - sum(stage_seconds.values()), 0)
    time_fractions = {stage: value / sum(stage_seconds.values()) for stage, value in stage_seconds.items()}
    try:
        benchmark.time_epoch(benchmark.create_torch_loader(0))
    except (RuntimeError, TypeError):  # default_collate rejects variable-shape fields and None
        return time_fractions, loader.collate_fn
    return time_fractions, None


def print_bench_result(result: dict[str, Any], printer: Printer) -> None:
    description = "an iterable dataset" if result["samples"] is None else format_count(result["samples"], "sample")
    printer.print_line(f"{result['source']}: {description} in batches of {result['batch_size']}", "bold")
    if size := result["image_size"]:
        printer.print_line(f"Images are cropped at random to {size}x{size}, flipped and normalized; torch uses Pillow")
    printer.print_line()
    rows = []
    for feedline_run, torch_run in zip(result["runs"][::2], result["runs"][1::2]):
        feedline_rate, torch_rate = feedline_run["samples_per_second"], torch_run["samples_per_second"]
        speedup = feedline_rate / torch_rate
        rows.append((feedline_run["workers"], f"{feedline_rate:,.0f}", f"{torch_rate:,.0f}", f"{speedup:.1f}x"))
    printer.print_table([">Workers", ">feedline samples/s", ">torch samples/s", ">Ratio"], rows)
    printer.print_line()
    breakdown = ", ".join(f"{stage} {fraction:.0%}" for stage, fraction in result["time_shares"].items())
    printer.print_line(f"Time per stage with num_workers=0: {breakdown}")
    printer.print_line(f"Best: num_workers={result['best_workers']}, at {result['speedup']:.1f}x torch's best", "bold")
    if result["torch_collate"] != "default_collate":
        printer.print_line(
            "torch's default_collate cannot batch these samples, so its loader used feedline's collate_fn"
        )
    if not all(run["whole_epoch"] for run in result["runs"]):
        printer.print_line("Some epochs were stopped at the time limit; increase --seconds to time complete epochs")

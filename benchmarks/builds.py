"""Builds from files, in a warm process, against Hugging Face datasets and a bare PyArrow read and durable write."""

import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from PIL import Image, ImageOps

import feedline as fl
from benchmarks import workloads
from benchmarks.harness import Benchmark, Case, SelfTimedContender, time_call

BARE_ARROW = "PyArrow and fsync"


def generate_scalar_table(row_count, column_count):
    rng = np.random.default_rng(0)
    return pa.table(
        {
            f"c{index}": rng.normal(size=row_count).round(4) if index % 2 else rng.integers(0, 1000, row_count)
            for index in range(column_count)
        }
    )


def generate_token_table(row_count):
    sequences = workloads.generate_sequences(row_count)
    return pa.table({"tokens": sequences, "label": np.arange(row_count) % 2})


def generate_mixed_table(row_count):
    rng = np.random.default_rng(0)
    words = np.array(["alpha", "beta, gamma", "délta", 'say "hi"', "epsilon zeta eta theta"])
    columns = {"id": np.arange(row_count), "city": rng.choice(words, row_count)}
    columns["review"] = [" ".join(row) for row in rng.choice(words, (row_count, 8))]
    columns["price"] = pa.array(rng.uniform(0, 99, row_count).round(2), mask=rng.random(row_count) < 0.05)
    return pa.table(columns | {"count": rng.integers(0, 50, row_count)})


def write_json_lines(table, path):
    with path.open("w") as file:
        for batch in table.to_batches(4096):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


# For each extension: the writer, PyArrow's reader, and the name of Hugging Face's.
FORMATS = {
    "parquet": (pq.write_table, pq.read_table, "from_parquet"),
    "jsonl": (write_json_lines, pa.json.read_json, "from_json"),
    "csv": (pa.csv.write_csv, pa.csv.read_csv, "from_csv"),
}


def write_durably(table, directory):
    directory.mkdir()
    with pa.OSFile(str(directory / "data.arrow"), "wb") as file:
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        os.fsync(file.fileno())


def create_build_contender(build, output_directory):
    """Deleting the output is not timed. It also keeps a peer's unsynced pages from slowing the next contender."""

    def time_build():
        seconds = time_call(lambda: build(output_directory))
        shutil.rmtree(output_directory)
        return seconds

    return SelfTimedContender(time_build)


def prepare_build(context, table_factory, extension, target_ratios):
    table, path = table_factory(), context.directory / f"rows.{extension}"
    write_table, read_table, peer_method = FORMATS[extension]
    write_table(table, path)
    expected = table.slice(len(table) - 100).to_pylist()
    store = fl.write(context.directory / "check", path)
    assert len(store) == len(table) and fl.to_list(list(store.subset(slice(-100, None)))) == expected
    builds = {"feedline": lambda directory: fl.write(directory, path)}
    if context.include_peers:
        import datasets

        datasets.disable_progress_bars()
        read_dataset = getattr(datasets.Dataset, peer_method)
        builds["HF datasets"] = lambda directory: read_dataset(str(path), cache_dir=str(directory))
        builds[BARE_ARROW] = lambda directory: write_durably(read_table(path), directory)
        assert builds["HF datasets"](context.directory / "peer-check").to_list()[-100:] == expected
    os.sync()
    contenders = {name: create_build_contender(build, context.directory / "output") for name, build in builds.items()}
    return Benchmark(contenders, target_ratios, len(table), "rows")


def write_photographs(directory, size, image_count):
    """Write random crops of scikit-learn's two photographs, with one class for each."""
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    for label, pixels in enumerate(load_sample_images().images):
        (directory / str(label)).mkdir(parents=True)
        for index, (left, top) in enumerate(rng.integers(0, (140, 52), (image_count // 2, 2))):
            image = Image.fromarray(pixels[top : top + 375, left : left + 500]).resize(size)
            image.save(directory / str(label) / f"{index:04}.jpg", quality=95)


def resize_with_pillow(path):
    with Image.open(path) as image:
        image.draft("RGB", (256, 256))
        image = ImageOps.exif_transpose(image).convert("RGB")
    buffer = io.BytesIO()
    size = [side * 256 // min(image.size) for side in image.size]
    image.resize(size, Image.Resampling.BILINEAR).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def prepare_resizing_build(context, size, image_count):
    write_photographs(source := context.directory / "photos", size, image_count)
    paths, core_count = sorted(source.glob("*/*")), os.cpu_count()

    def build_with_threads(directory):
        with ThreadPoolExecutor(core_count) as executor:
            write_durably(pa.table({"image": list(executor.map(resize_with_pillow, paths))}), directory)

    builds = {"feedline": lambda directory: fl.write(directory, source, resize=256)}
    actual = builds["feedline"](context.directory / "check")[-1]["image"]
    pixels = [np.asarray(Image.open(io.BytesIO(data)), float) for data in (actual, resize_with_pillow(paths[-1]))]
    assert np.abs(pixels[0] - pixels[1]).mean() < 1.5
    if context.include_peers:
        import datasets

        datasets.disable_progress_bars()

        def build_with_datasets(directory):
            directory.mkdir()
            datasets.Dataset.from_dict({"path": list(map(str, paths))}).map(
                lambda row: {"image": resize_with_pillow(row["path"])},
                num_proc=core_count,
                cache_file_name=str(directory / "data.arrow"),
            )

        builds |= {"HF datasets": build_with_datasets, "Pillow on threads": build_with_threads}
    os.sync()
    contenders = {name: create_build_contender(build, context.directory / "output") for name, build in builds.items()}
    return Benchmark(contenders, {}, image_count, "images")


def generate_cases():
    for title, table_factory, extension, target_ratios in [
        ("Parquet, 100 scalar columns", lambda: generate_scalar_table(50_000, 100), "parquet", {"HF datasets": 1.5}),
        ("Parquet, 500 scalar columns", lambda: generate_scalar_table(30_000, 500), "parquet", {"HF datasets": 1.5}),
        ("Parquet, token lists", lambda: generate_token_table(50_000), "parquet", {BARE_ARROW: 0.8}),
        ("JSON Lines, token lists", lambda: generate_token_table(50_000), "jsonl", {"HF datasets": 2}),
        ("JSON Lines, text and numbers", lambda: generate_mixed_table(300_000), "jsonl", {}),
        ("CSV, 100 scalar columns", lambda: generate_scalar_table(50_000, 100), "csv", {"HF datasets": 2}),
        ("CSV, text and numbers", lambda: generate_mixed_table(300_000), "csv", {"HF datasets": 2}),
        ("CSV, 1,000 rows", lambda: generate_mixed_table(1000), "csv", {}),
    ]:
        yield Case(f"Build: {title}", prepare_build, table_factory, extension, target_ratios)
    for size, image_count in ((500, 375), 600), ((4000, 3000), 40):
        yield Case(f"Build: {size[0]}x{size[1]} JPEGs, resize=256", prepare_resizing_build, size, image_count)

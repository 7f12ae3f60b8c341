"""Writers and shuffled loaders of the peer libraries."""

import contextlib
import functools
import io

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workloads import ColumnDataset, count_rows, create_worker_variants


def create_torch_loaders(columns, batch_size):
    tensor_dataset = TensorDataset(*map(torch.from_numpy, columns.values()))
    loaders = {"torch (arrays)": DataLoader(ColumnDataset(columns), batch_size, True)}
    return loaders | create_worker_variants("torch", functools.partial(DataLoader, tensor_dataset, batch_size, True))


def create_tensordict_loaders(columns, batch_size, directory):
    from tensordict import TensorDict

    row_count = count_rows(columns)
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    memmap = TensorDict(tensors, [row_count]).memmap(directory)
    return {
        "tensordict (loader)": DataLoader(memmap, batch_size, True, collate_fn=lambda batch: batch),
        "tensordict (indexing)": lambda: (memmap[indices] for indices in torch.randperm(row_count).split(batch_size)),
    }


def import_datasets():
    """Return Hugging Face's `datasets` module, with progress bars disabled."""
    import datasets

    datasets.disable_progress_bars()
    return datasets


def infer_hugging_face_features(columns):
    datasets = import_datasets()

    def infer_feature(column):
        dtype, shape = str(column.dtype), column.shape[1:]
        if len(shape) > 1:
            return getattr(datasets, f"Array{len(shape)}D")(shape, dtype)
        return datasets.List(datasets.Value(dtype), length=shape[0]) if shape else datasets.Value(dtype)

    return datasets.Features({name: infer_feature(column) for name, column in columns.items()})


def save_hugging_face_dataset(columns, directory, features=None):
    import_datasets().Dataset.from_dict(columns, features).save_to_disk(directory)


def create_hugging_face_loaders(directory, batch_size, collate_fn=None):
    dataset = import_datasets().load_from_disk(directory).with_format("torch")
    loader_factory = functools.partial(DataLoader, dataset, batch_size, True, collate_fn=collate_fn)
    return create_worker_variants("HF datasets", loader_factory)


def write_hugging_face(samples, features, output_path):
    """Write `samples` with the writer that `Dataset.from_generator` uses, without its hashing and caching."""
    with import_datasets().arrow_writer.ArrowWriter(features=features, path=str(output_path)) as writer:
        for sample in samples:
            writer.write(sample)
        writer.finalize()


def write_litdata(samples, output_directory, chunk_size=None):
    """Write `samples` with the writer that `litdata.optimize` uses, without its worker processes."""
    from litdata.streaming import Cache

    output_directory.mkdir()
    with contextlib.redirect_stdout(io.StringIO()):
        cache = Cache(str(output_directory), chunk_size=chunk_size, chunk_bytes=None if chunk_size else "64MB")
        for index, sample in enumerate(samples):
            cache[index] = sample
        cache.done()
        cache.merge()


def create_litdata_loaders(samples, batch_size, directory):
    import litdata

    write_litdata(samples, directory)

    def create_loader(**worker_options):
        dataset = litdata.StreamingDataset(str(directory), shuffle=True)
        return litdata.StreamingDataLoader(dataset, batch_size=batch_size, **worker_options)

    return create_worker_variants("LitData", create_loader)


def create_grain_loaders(columns, batch_size):
    import grain

    batches = grain.MapDataset.source(ColumnDataset(columns)).shuffle(seed=0).batch(batch_size)
    # Grain's documentation recommends num_threads=0 for in-memory data.
    return {"Grain": batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))}


def create_spdl_process_loaders(dataset, batch_size):
    from spdl.dataloader import get_pytorch_dataloader

    loader = get_pytorch_dataloader(dataset, batch_size, shuffle=True, num_workers=2, multiprocessing_context="fork")
    return {"SPDL": loader}


def create_copy_baselines(columns, batch_size):
    """Return contenders that measure the hardware limit: every batch is copied into the same output buffers."""
    row_count = count_rows(columns)
    output_buffers = [np.empty((batch_size, *column.shape[1:]), column.dtype) for column in columns.values()]
    batch_offsets = range(0, row_count - batch_size + 1, batch_size)

    def copy_sequential_rows():
        for offset in batch_offsets:
            for column, output_buffer in zip(columns.values(), output_buffers):
                output_buffer[...] = column[offset : offset + batch_size]

    def gather_shuffled_rows():
        permutation = np.random.default_rng().permutation(row_count)
        for offset in batch_offsets:
            for column, output_buffer in zip(columns.values(), output_buffers):
                column.take(permutation[offset : offset + batch_size], 0, output_buffer, "clip")

    return {"sequential copy": copy_sequential_rows, "numpy.take": gather_shuffled_rows}

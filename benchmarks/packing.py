"""Shuffled epochs of model-ready rows from tokens that are stored once: `chunk` and `pack`."""

import functools

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader

import feedline as fl
from benchmarks import peers
from benchmarks.harness import Benchmark, Case, bind_contenders
from benchmarks.workloads import consume_batches, create_worker_variants

EOS_TOKEN = 50_256


def generate_lengths(document_count, mean_length):
    """Return log-normal lengths, whose long tail is like that of web pages."""
    lengths = np.random.default_rng(0).lognormal(np.log(mean_length) - 0.5, 1, document_count)
    return np.ceil(lengths).astype(np.int64)


def generate_documents(token_count, mean_length):
    offsets = np.concatenate([[0], generate_lengths(token_count // mean_length, mean_length).cumsum()])
    tokens = np.random.default_rng(1).integers(1, EOS_TOKEN, offsets[-1]).astype(np.uint16)
    return pa.ListArray.from_arrays(offsets.astype(np.int32), tokens)


def iter_memmap_batches(path, length, batch_size, is_tuned, shuffle=True):
    """Yield inputs and targets by slicing a memory map, from each row once.

    nanoGPT maps the file again for each batch, to bound its memory, and slices by the items of a tensor.
    With `is_tuned`, the file is mapped once and the offsets are Python integers.
    """
    tokens = np.memmap(path, np.uint16, "r")
    row_count = (len(tokens) - 1) // length
    starts = (torch.randperm(row_count) if shuffle else torch.arange(row_count)) * length
    for row_starts in starts.split(batch_size):
        if is_tuned:
            row_starts = row_starts.tolist()
        else:
            tokens = np.memmap(path, np.uint16, "r")
        inputs = [tokens[start : start + length].astype(np.int64) for start in row_starts]
        targets = [tokens[start + 1 : start + 1 + length].astype(np.int64) for start in row_starts]
        yield torch.stack(list(map(torch.from_numpy, inputs))), torch.stack(list(map(torch.from_numpy, targets)))


def prepare_chunk(context, mean_length, length, batch_size, fields=None):
    """feedline's batches have four fields, unless `fields` selects some; the peers' have two."""
    documents = generate_documents(20_000_000, mean_length)
    store = fl.write(context.directory / "store", pa.table({"input_ids": documents}))
    rows = fl.chunk(store, "input_ids", length, eos=EOS_TOKEN, labels_from="input_ids")
    loader = fl.DataLoader(rows.select(fields) if fields else rows, batch_size, shuffle=True)
    contenders = {"feedline": lambda: consume_batches(loader)}
    if context.include_peers:
        path = context.directory / "tokens.bin"
        np.insert(documents.values.to_numpy(), documents.offsets.to_numpy()[1:], EOS_TOKEN).tofile(path)
        iter_batches = functools.partial(iter_memmap_batches, path, length, batch_size)
        for (inputs, _), batch in zip(iter_batches(True, shuffle=False), fl.DataLoader(rows, batch_size)):
            assert torch.equal(inputs, batch["input_ids"][: len(inputs)])
        contenders["nanoGPT-style slicing"] = lambda: consume_batches(iter_batches(False))
        contenders["tuned slicing"] = lambda: consume_batches(iter_batches(True))
    return Benchmark(contenders, {"nanoGPT-style slicing": 2}, rows.token_count, "tokens")


def compute_label_checksum(loader):
    """Padding and each document's first token have no label, so this does not depend on which documents share a row."""
    return sum(int((batch["labels"].clamp(0) * batch["position_ids"]).sum()) for batch in loader)


def prepare_pack(context, mean_length, length, batch_size, includes_planning=False):
    documents = generate_documents(2_000_000, mean_length)
    store = fl.write(context.directory / "store", pa.table({"input_ids": documents}))

    def create_loader():
        rows = fl.pack(store, "input_ids", length, dtype=torch.int64, labels_from="input_ids")
        return fl.DataLoader(rows, batch_size, shuffle=True)

    loaders = {"feedline": create_loader()}
    contenders = {"feedline": lambda: consume_batches(create_loader())}
    if context.include_peers:
        from trl import pack_dataset
        from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

        dataset = peers.import_datasets().Dataset(pa.table({"input_ids": documents.cast(pa.list_(pa.int32()))}))
        collate_fn = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)

        def create_peer_factory():
            packed = pack_dataset(dataset, length, "bfd_split")
            return functools.partial(DataLoader, packed, batch_size, True, collate_fn=collate_fn)

        def run_peer_epoch(worker_count):
            consume_batches(create_peer_factory()(num_workers=worker_count))

        loaders |= create_worker_variants("TRL", create_peer_factory())
        contenders |= bind_contenders(run_peer_epoch, {f"TRL ({count} workers)": count for count in (0, 2)})
    assert len(set(map(compute_label_checksum, loaders.values()))) == 1
    contenders = contenders if includes_planning else bind_contenders(consume_batches, loaders)
    return Benchmark(contenders, {"TRL": 2}, len(documents.values), "tokens")


def generate_cases():
    for mean_length, length, batch_size in [(1000, 1024, 12), (500, 256, 64), (1000, 2048, 8), (100, 1024, 16)]:
        title = f"`chunk`: documents of {mean_length:,} tokens, batch {batch_size} x {length:,}"
        yield Case(title, prepare_chunk, mean_length, length, batch_size)
    yield Case(
        "`chunk`: only tokens and labels, batch 8 x 2,048", prepare_chunk, 1000, 2048, 8, ["input_ids", "labels"]
    )
    for mean_length, length, batch_size in [(300, 2048, 8), (40, 512, 32), (2000, 8192, 1)]:
        title = f"`pack`: documents of {mean_length:,} tokens, batch {batch_size} x {length:,}"
        yield Case(title, prepare_pack, mean_length, length, batch_size)
    yield Case("`pack`: planning and one epoch, batch 8 x 2,048", prepare_pack, 300, 2048, 8, True)

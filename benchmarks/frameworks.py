"""Shuffled epochs under Accelerate, Fabric and Lightning's Trainer, beside the loader alone and torch's loader.

Trainer's own loop takes longer than a batch does, so its rows count the time that it spends fetching batches.
"""

import functools
import logging
import time
import warnings

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.profilers import Profiler

import feedline as fl
from benchmarks import workloads
from benchmarks.harness import FEEDLINE, Benchmark, Case, SelfTimedContender
from benchmarks.workloads import compute_sample_checksums, create_epoch_contenders, create_worker_variants
from feedline.integrations.accelerate import prepare_loader
from feedline.integrations.lightning import LoaderCheckpoint

ALONE = "feedline alone"
TARGET_RATIOS = {ALONE: 0.8}


class FetchProfiler(Profiler):
    """Sums the time that `Trainer` waits for training batches."""

    seconds = 0.0

    def start(self, action_name):
        if action_name.endswith("train_dataloader_next"):
            self.seconds -= time.perf_counter()

    def stop(self, action_name):
        if action_name.endswith("train_dataloader_next"):
            self.seconds += time.perf_counter()


class BatchConsumer(lightning.LightningModule):
    def __init__(self, consume_batch):
        super().__init__()
        self.consume_batch, self.automatic_optimization = consume_batch, False

    def training_step(self, batch, batch_index):
        self.consume_batch(batch)

    def configure_optimizers(self):
        return None


def time_trainer_fetches(loader, consume_batch=lambda batch: None):
    profiler = FetchProfiler()
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, profiler=profiler, callbacks=[LoaderCheckpoint()], **options
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(BatchConsumer(consume_batch), loader)
    return profiler.seconds


def list_trainer_batches(loader):
    batches = []
    time_trainer_fetches(loader, batches.append)
    return batches


def create_accelerate_contenders(create_loader, torch_loaders):
    accelerator = Accelerator(cpu=True)
    loaders = {ALONE: create_loader(), FEEDLINE: prepare_loader(accelerator, create_loader())}
    return create_epoch_contenders(loaders | {name: accelerator.prepare(each) for name, each in torch_loaders.items()})


def create_fabric_contenders(create_loader, torch_loaders):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    loaders = {ALONE: create_loader(), FEEDLINE: fabric.setup_dataloaders(create_loader())}
    return create_epoch_contenders(
        loaders | {name: fabric.setup_dataloaders(each) for name, each in torch_loaders.items()}
    )


def create_trainer_contenders(create_loader, torch_loaders):
    alone, loaders = create_loader(), {FEEDLINE: create_loader(), **torch_loaders}
    expected = compute_sample_checksums(alone)
    for loader in loaders.values():
        torch.testing.assert_close(compute_sample_checksums(list_trainer_batches(loader)), expected)
    return create_epoch_contenders({ALONE: alone}) | {
        name: SelfTimedContender(functools.partial(time_trainer_fetches, loader)) for name, loader in loaders.items()
    }


def generate_tokens(row_count):
    sequences = workloads.generate_sequences(row_count)
    return {"tokens": sequences}, workloads.create_token_samples(sequences), workloads.collate_padded_tokens


def generate_images(row_count):
    columns = workloads.generate_images(row_count)
    return columns, workloads.ColumnDataset(columns), None


def prepare_framework(context, create_contenders, generate_data, row_count, batch_size):
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    columns, dataset, collate_fn = generate_data(row_count)
    store = fl.write(context.directory / "store", fl.open(columns))
    create_loader = functools.partial(fl.DataLoader, store, batch_size, shuffle=True, shard=True, pad=0)
    create_peer = functools.partial(torch.utils.data.DataLoader, dataset, batch_size, True, collate_fn=collate_fn)
    torch_loaders = create_worker_variants("torch", create_peer) if context.include_peers else {}
    return Benchmark(create_contenders(create_loader, torch_loaders), TARGET_RATIOS, row_count)


def generate_cases():
    for framework, create_contenders in {
        "Accelerate": create_accelerate_contenders,
        "Fabric": create_fabric_contenders,
        "Lightning": create_trainer_contenders,
    }.items():
        for title, *arguments in [
            ("padded tokens, batch 64", generate_tokens, 20_000, 64),
            ("images, batch 64", generate_images, 2_048, 64),
        ]:
            yield Case(f"{framework}: {title}", prepare_framework, create_contenders, *arguments)

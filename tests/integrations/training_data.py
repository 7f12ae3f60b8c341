"""The loaders and the model that the frameworks' jobs share. Every batch has `id` and `tokens`."""

import numpy as np
import torch
import torch.distributed as dist

import feedline as fl


def get_rank_and_world_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather_ids(batches):
    """Return the sorted ids in the lists `batches` of all ranks."""
    shards = [batches] * get_rank_and_world_size()[1]
    if dist.is_initialized():
        dist.all_gather_object(shards, batches)
    return sorted(sample_id for shard in shards for batch in shard for sample_id in batch)


def list_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def create_store(size):
    return fl.open({"id": np.arange(size), "tokens": [np.ones(1 + index**2 % 11, np.int64) for index in range(size)]})


def create_mix(size=128, num_samples=32, seed=0):
    store = create_store(size)
    halves = [store.subset(slice(0, size // 2)), store.subset(slice(size // 2, size))]
    return fl.mix(halves, [1, 1], num_samples=num_samples, seed=seed)


class ShuffledStream(torch.utils.data.IterableDataset):
    """Has no length and no state. Its order depends on the epoch."""

    epoch = 0

    def __init__(self, size=16, splits_by_rank=False):
        self.size, self.splits_by_rank = size, splits_by_rank

    def set_epoch(self, epoch):
        self.epoch = epoch

    def list_samples(self):
        rank, world_size = get_rank_and_world_size() if self.splits_by_rank else (0, 1)
        ids = np.random.default_rng(self.epoch).permutation(self.size)[rank::world_size]
        return [{"id": int(sample_id), "tokens": torch.ones(2, dtype=torch.int64)} for sample_id in ids]

    def __iter__(self):
        return iter(self.list_samples())


class StatefulStream(ShuffledStream):
    """Counts its own passes, so that only its state tells the order."""

    position, set_epoch = 0, None

    def __iter__(self):
        samples = self.list_samples()
        while self.position < len(samples):
            self.position += 1
            yield samples[self.position - 1]
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def add_noise(batch):
    return batch | {"tokens": batch["tokens"] + torch.rand(())}


def create_loader(kind, **options):
    """Each kind has about four steps an epoch, on one rank or two, and random draws that reach the weights."""
    batch_size = 4 // get_rank_and_world_size()[1]
    options = {"pad": 0, "transform": add_noise} | options
    if kind in ("sharded", "unsharded"):
        return fl.DataLoader(create_store(16), batch_size, shuffle=True, **{"shard": kind == "sharded"} | options)
    if kind == "blocks":
        return fl.DataLoader(create_store(16), batch_size, shuffle=fl.BlockShuffle(), **{"shard": True} | options)
    if kind == "budget":
        return fl.DataLoader(
            create_mix(64, 12, seed=1), shuffle=True, max_tokens=6 * batch_size, length="tokens", shard=True, **options
        )
    stream = {
        "stream": ShuffledStream(),
        "stateful": StatefulStream(),
        "split": ShuffledStream(splits_by_rank=True),
        "split_unsharded": StatefulStream(splits_by_rank=True),
    }[kind]
    return fl.DataLoader(stream, batch_size, shard=kind != "split_unsharded", **options)


class Regressor(torch.nn.Module):
    """Its final weight depends on every batch, and on their order."""

    def __init__(self):
        super().__init__()
        self.weight, self.step_ids = torch.nn.Parameter(torch.ones((), dtype=torch.float64)), []

    def forward(self, id, tokens):
        self.step_ids.append(id.tolist())
        return {"loss": ((self.weight * tokens.double().mean(1) - id) ** 2).mean()}

    def create_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)

    def get_result(self):
        return self.step_ids, self.weight.item()

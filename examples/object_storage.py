"""Write a store to a bucket from two ranks, train on it with four, and resume in mid-epoch with three.

    torchrun --standalone --nproc-per-node 2 examples/object_storage.py write s3://bucket/points
    torchrun --standalone --nproc-per-node 4 examples/object_storage.py train s3://bucket/points runs/points --steps 19
    torchrun --standalone --nproc-per-node 3 examples/object_storage.py train s3://bucket/points runs/points

Credentials come from the environment or ~/.aws. For MinIO or another S3 server, set AWS_ENDPOINT_URL.
The samples are generated points around the centers of their classes, and are stored sorted by class.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import feedline as fl

CLASS_COUNT = 8
SAMPLES_PER_CLASS = 1024
FEATURE_COUNT = 1024


def generate_batches(labels):
    for label in labels:
        rng = np.random.default_rng(label)
        center = rng.normal(0, 0.2, FEATURE_COUNT).astype(np.float32)
        yield {
            "id": label * SAMPLES_PER_CLASS + np.arange(SAMPLES_PER_CLASS),
            "features": center + rng.standard_normal((SAMPLES_PER_CLASS, FEATURE_COUNT), np.float32),
            "label": np.full(SAMPLES_PER_CLASS, label),
        }


def write_store(url):
    """Each rank generates and uploads its own classes. One commit publishes all of them."""
    own_labels = np.array_split(np.arange(CLASS_COUNT), dist.get_world_size())[dist.get_rank()]
    store = fl.write(url, generate_batches(own_labels), batched=True, mode="overwrite", shard=True)
    if dist.get_rank() == 0:
        print(f"wrote {len(store)} samples from {dist.get_world_size()} ranks")


def train_model(url, output_directory, max_steps):
    """Continue the epoch from the checkpoint, if there is one, for at most `max_steps` steps."""
    # For a remote store, shuffle=True shuffles blocks, and each rank downloads only its own.
    loader = fl.DataLoader(fl.open(url), batch_size=32, shuffle=True, shard=True, seed=0)
    torch.manual_seed(0)
    model = nn.Linear(FEATURE_COUNT, CLASS_COUNT)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint_path, trained_ids = output_directory / "checkpoint.pt", []
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, weights_only=True)
        for name, component in components.items():
            component.load_state_dict(checkpoint[name])
    ddp_model = nn.parallel.DistributedDataParallel(model)

    for step, batch in enumerate(loader, 1):
        loss = nn.functional.cross_entropy(ddp_model(batch["features"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        trained_ids += batch["id"].tolist()
        if step == max_steps:
            break

    output_directory.mkdir(parents=True, exist_ok=True)
    np.save(output_directory / f"ids-rank-{dist.get_rank()}-of-{dist.get_world_size()}.npy", trained_ids)
    if dist.get_rank() == 0:
        torch.save({name: each.state_dict() for name, each in components.items()}, checkpoint_path.with_suffix(".tmp"))
        checkpoint_path.with_suffix(".tmp").replace(checkpoint_path)
        print(f"trained for {step} steps on {dist.get_world_size()} ranks: loss {loss.item():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["write", "train"])
    parser.add_argument("url", help="the store's URL, or a directory that all ranks share")
    parser.add_argument("output_directory", type=Path, nargs="?", default="runs/points", help="for the checkpoint")
    parser.add_argument("--steps", type=int, help="stop after this many steps; by default at the end of the epoch")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    if args.command == "write":
        write_store(args.url)
    else:
        train_model(args.url, args.output_directory, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

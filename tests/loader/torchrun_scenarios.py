"""Run by torchrun, for test_frameworks.py. Each rank saves the ids that it received."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import feedline as fl
from tests.support.datasets import FunctionDataset, create_numbered_sample
from tests.support.helpers import take_batches


def get_step_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def run_restarted_job(directory):
    # The loader is created before the process group.
    loader = fl.DataLoader(FunctionDataset(41, create_numbered_sample), 3, shuffle=True, shard=True, num_workers=1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    if (directory / "state.pt").exists():
        loader.load_state_dict(torch.load(directory / "state.pt", weights_only=True))
        return {"steps": get_step_ids(loader)}
    steps = get_step_ids(take_batches(loader, 3))
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(loader.state_dict(), directory / "state.pt")
    return {"steps": steps}


if __name__ == "__main__":
    scenario_name, output_directory = sys.argv[1], Path(sys.argv[2])
    scenario_results = globals()[scenario_name](output_directory)
    (output_directory / f"rank{dist.get_rank()}.json").write_text(json.dumps(scenario_results))
    dist.barrier()
    dist.destroy_process_group()

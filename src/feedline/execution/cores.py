"""The number of cores that this process may use without taking another rank's."""

import math
import os
from pathlib import Path

import torch
import torch.distributed as dist

from feedline.execution.affinity import count_cores

# The number of ranks on this node, as torchrun, Open MPI, MPICH, DeepSpeed and Slurm give it.
_LOCAL_SIZE_VARIABLES = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_SIZE"),
    "SLURM_NTASKS_PER_NODE",
)
_CGROUP_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def get_core_share() -> int:
    """Divide the node's cores among its ranks and, in a worker process, a rank's among its workers."""
    own_count, worker = count_cores(), torch.utils.data.get_worker_info()
    # A launcher that pins each rank to its own cores has already divided its cores among them.
    node_count = min(max(own_count, count_cores(os.getppid())), _get_cgroup_quota())
    rank_share = min(own_count, node_count // _count_local_ranks())
    return max(int(rank_share) // (worker.num_workers if worker else 1), 1)


def _get_cgroup_quota() -> float:
    """A container may see all of its host's cores, and be allowed the time of a few."""
    try:
        quota, period = map(int, _CGROUP_QUOTA_PATH.read_text().split())
    except (OSError, ValueError):  # no cgroup, or the quota "max"
        return math.inf
    return math.ceil(quota / period)


def _count_local_ranks() -> int:
    for name in _LOCAL_SIZE_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    # Without a launcher's word, assume a rank for each accelerator, or else one node.
    return world_size if world_size == 1 else min(world_size, torch.accelerator.device_count() or world_size)

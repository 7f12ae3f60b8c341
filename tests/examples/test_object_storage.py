import os
import re
import runpy

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.helpers import ROOT, run_torchrun
from tests.support.rank_pool import run_on_ranks

SCRIPT = "examples/object_storage.py"
SAMPLE_COUNT = 8192


def load_ids(directory, world_size):
    return np.concatenate([np.load(directory / f"ids-rank-{rank}-of-{world_size}.npy") for rank in range(world_size)])


@pytest.fixture
def environment(minio, tmp_path):
    return minio.environment | {"FEEDLINE_CACHE_DIR": str(tmp_path / "cache")}


@run_on_ranks(2)
def test_example_writes_and_trains(world_size, bucket_url, environment, tmp_path):
    os.environ.update(environment)
    example = runpy.run_path(str(ROOT / SCRIPT))
    example["write_store"](bucket_url)
    example["train_model"](bucket_url, tmp_path, 5)
    dist.barrier()
    assert len(set(load_ids(tmp_path, 2))) == 5 * 2 * 32


@pytest.mark.slow
@pytest.mark.timeout(700)
def test_example_writes_from_two_ranks_trains_on_four_and_resumes_on_three(bucket_url, tmp_path):
    assert f"wrote {SAMPLE_COUNT} samples from 2 ranks" in run_torchrun(2, SCRIPT, "write", bucket_url)
    run_torchrun(4, SCRIPT, "train", bucket_url, tmp_path, "--steps=19")
    output = run_torchrun(3, SCRIPT, "train", bucket_url, tmp_path)
    # The remaining 5,760 samples are 60 steps of 3 ranks, so no sample is repeated to even the ranks.
    assert sorted([*load_ids(tmp_path, 4), *load_ids(tmp_path, 3)]) == list(range(SAMPLE_COUNT))
    assert float(re.search(r"for 60 steps on 3 ranks: loss ([\d.]+)", output)[1]) < 0.5

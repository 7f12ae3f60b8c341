"""Jobs under torchrun on loopback. tests/integrations has those under frameworks."""

import json

import pytest

from tests.support.helpers import run_torchrun


def run_scenario(name, world_size, directory):
    """Return, for each of the scenario's results, its value on every rank."""
    run_torchrun(world_size, "-m", "tests.loader.torchrun_scenarios", name, directory)
    results = [json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(world_size)]
    return {key: [result[key] for result in results] for key in results[0]}


def merge_shards(shards):
    """Return the sorted ids of all ranks, which must have taken equally many steps."""
    assert len(set(map(len, shards))) == 1
    return sorted(sample_id for steps in shards for batch in steps for sample_id in batch)


@pytest.mark.slow
def test_job_on_two_ranks_resumes_on_three(tmp_path):
    first, second = (run_scenario("run_restarted_job", world_size, tmp_path)["steps"] for world_size in (2, 3))
    assert sorted(merge_shards(first) + merge_shards(second)) == list(range(41))

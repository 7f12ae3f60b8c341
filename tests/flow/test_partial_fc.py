import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import feedline.flow as flow
from tests.mesh.layouts import S0, B, get_world_placement, list_layouts
from tests.support.rank_pool import run_on_ranks


def check_sample(weight, label, num_sample):
    results = flow.distributed_partial_fc_sample(weight, label, num_sample)
    assert [result.shape for result in results] == [label.shape, (num_sample,), (num_sample, weight.shape[1])]
    mapped_label, sampled_label, sampled_weight = (result.numpy() for result in results)
    reference_weight = torch.tensor(weight.numpy(), requires_grad=True)
    assert np.array_equal(sampled_label[mapped_label], label.numpy()) and len(set(sampled_label)) == num_sample
    assert np.array_equal(sampled_weight, reference_weight.detach()[sampled_label]) and results[1].dtype == label.dtype
    weight.grad = None
    (results[2] * results[2]).sum().backward()
    (reference_weight[sampled_label] * reference_weight[sampled_label]).sum().backward()
    assert np.array_equal(weight.grad.numpy(), reference_weight.grad)
    return sampled_label


@run_on_ranks(1, 2, pytest.param(4, marks=pytest.mark.slow))
def test_sample_invariants_hold_for_50000_classes_and_negatives_are_resampled(world_size):
    weight = flow.randn(50_000, 128, placement=get_world_placement(), sbp=B, requires_grad=True)
    label = flow.randint(0, 50_000, (512,), placement=get_world_placement(), sbp=S0)
    sampled_label = check_sample(weight, label, 5000)
    assert np.bincount(sampled_label // (50_000 // world_size)).tolist() == [5000 // world_size] * world_size
    resampled = flow.distributed_partial_fc_sample(weight, label, 5000)[1].numpy()
    assert len(set(sampled_label) & set(resampled)) < 1500


@run_on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
def test_uneven_shards_are_supported_in_all_layouts(world_size):
    for placement, sbp in list_layouts(world_size):
        weight = flow.randn(23, 3, placement=placement, sbp=sbp, requires_grad=True)
        label = flow.tensor([22, 0, 12, 11, 22], flow.int32, placement=get_world_placement(), sbp=S0)
        check_sample(weight, label, 12)


def test_local_tensors_are_treated_as_one_shard():
    check_sample(flow.randn(9, 2, requires_grad=True), flow.tensor([8, 1, 8]), 9)


@run_on_ranks(2)
def test_invalid_input_raises_on_every_rank(world_size):
    weight, rank = flow.randn(9, 2, placement=get_world_placement(), sbp=S0), dist.get_rank()
    cases = [
        ("label 9 is out of range", [9 * rank], 4),
        ("label -1 is out of range", [-rank], 4),
        ("3 positive classes, over its quota of 2", [5, 6, 7] if rank else [0], 4),
        ("divisible by the rank count 2", [0], 3),
        ("between 1 and the class count 9", [0], 10),
        ("on rank 0 but num_sample=4", [0], 2 + 2 * rank),
        ("must have an integer dtype", [0.0], 4),
    ]
    for message, labels, num_sample in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            flow.distributed_partial_fc_sample(
                weight, flow.tensor(labels).to_global(get_world_placement(), S0), num_sample
            )
    with pytest.raises(TypeError, match="both be global"):
        flow.distributed_partial_fc_sample(weight, flow.tensor([0]), 2)


@pytest.mark.parametrize(
    ("world_size", "device"),
    [pytest.param(2, "cpu", marks=pytest.mark.slow), pytest.param(1, "cuda", marks=pytest.mark.cuda)],
)
def test_example_loss_decreases_under_torchrun(world_size, device):
    launcher_command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example_arguments = [
        str(Path(__file__).parents[2] / "examples/partial_fc.py"),
        "--samples=2048",
        f"--device={device}",
    ]
    result = subprocess.run(
        [*launcher_command, f"--nproc-per-node={world_size}", *example_arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]
    assert len(losses) == 3 and losses[-1] < losses[0] / 2

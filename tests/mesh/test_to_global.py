import collections
import dataclasses
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import feedline as fl
from tests.mesh.layouts import (
    S0,
    S1,
    B,
    P,
    compute_shard,
    create_values,
    gather_tree,
    get_world_placement,
    list_layouts,
)
from tests.support.rank_pool import run_on_ranks


@run_on_ranks(1, 2, pytest.param(4, marks=pytest.mark.slow))
def test_redistribution_preserves_values_and_gradients_for_all_layout_pairs(world_size):
    # On four ranks, five rows give the last rank an empty shard, and one column gives three ranks empty shards.
    cases, full_tensors = list_layouts(world_size), [create_values(5, 3), create_values(4, 1)]
    for target, sbp in cases:
        shards = [compute_shard(value, *source).requires_grad_() for source in cases for value in full_tensors]
        global_tensors = [
            fl.to_global(shards[2 * index : 2 * index + 2], *source) for index, source in enumerate(cases)
        ]
        redistributed = [tensor for pair in fl.to_global(global_tensors, target, sbp) for tensor in pair]
        results = gather_tree(redistributed)
        for tensor, result, value in zip(redistributed, results, full_tensors * len(cases)):
            assert tensor.shape == value.shape and torch.equal(result, value)
            assert P in sbp or torch.equal(fl.to_local(tensor), compute_shard(value, target, sbp))
        sum((result**2).sum() for result in results).backward()
        for index, local in enumerate(shards):
            placement, source = cases[index // 2]
            assert torch.equal(
                local.grad, compute_shard(2 * full_tensors[index % 2], placement, [B if s == P else s for s in source])
            )


@run_on_ranks(2, 4)
def test_dtensor_full_tensor_equals_logical_value(world_size):
    for placement, sbp in list_layouts(world_size):
        tensor = fl.to_global(compute_shard(create_values(5, 3), placement, sbp), placement, sbp)
        assert isinstance(tensor, DTensor)
        assert dist.get_rank() not in placement.ranks or torch.equal(tensor.full_tensor(), create_values(5, 3))


@run_on_ranks(2)
@pytest.mark.parametrize("row_counts", [(3, 2), (2, 3), (0, 5), (5, 0), (0, 0)])
def test_uneven_shards_are_concatenated(world_size, row_counts):
    value = create_values(sum(row_counts), 2)
    local = value.split(row_counts)[dist.get_rank()].clone().requires_grad_()
    tensor = fl.to_global(local, get_world_placement(), S0)
    assert tensor.shape == value.shape and torch.equal(tensor.full_tensor(), value)
    (gather_tree(tensor) ** 2).sum().backward()
    assert torch.equal(local.grad, 2 * local)


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    names: list


@run_on_ranks(2)
def test_tree_preserves_containers_dtypes_and_non_tensor_leaves(world_size):
    rank = dist.get_rank()
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex64]
    fields = {str(dtype): (create_values(3, 2).T + rank).to(dtype) for dtype in (dtypes[::-1] if rank else dtypes)}
    tree = collections.OrderedDict(
        fields=fields, sample=Sample(create_values(1, 2), ["name"] * (rank + 1)), optional=None
    )
    result = gather_tree(fl.to_global(tree, get_world_placement(), S0))
    concatenated = torch.cat([create_values(3, 2).T, create_values(3, 2).T + 1])
    sample = Sample(create_values(1, 2).repeat(2, 1), tree["sample"].names)
    fields = {str(dtype): concatenated.to(dtype) for dtype in dtypes}
    assert fl.equal(result, collections.OrderedDict(fields=fields, sample=sample, optional=None))


@run_on_ranks(2)
def test_tree_uses_one_metadata_and_one_data_collective(world_size):
    tree = fl.to_global([create_values(2, index + 1) for index in range(50)], get_world_placement(), S0)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        fl.to_global(tree, sbp=B)
    assert collective.call_count == 2


@run_on_ranks(2)
def test_broadcast_uses_first_rank_value_and_copies_input(world_size):
    local = torch.full((), float(dist.get_rank() + 1))
    result = fl.to_local(fl.to_global(local, get_world_placement(), B))
    assert result == 1
    result.zero_()
    assert local == dist.get_rank() + 1


@run_on_ranks(2)
def test_rank_outside_placement_accepts_any_tensor(world_size):
    local = create_values(2, 2).double().requires_grad_() if dist.get_rank() else torch.zeros((), dtype=torch.int8)
    tensor = fl.to_global(local, fl.placement("cpu", [1]), S1)
    assert (tensor.shape, tensor.dtype, tensor.requires_grad) == ((2, 2), torch.float64, True)
    gather_tree(tensor).sum().backward()
    assert not dist.get_rank() or torch.equal(local.grad, torch.ones(2, 2))


@run_on_ranks(4)
def test_operator_results_on_rank_subset_redistribute_to_all_ranks(world_size):
    placement = fl.placement("cpu", [1, 3])
    local = compute_shard(create_values(4, 2), placement, [S0]).requires_grad_()
    x = fl.to_global(local, placement, S0)
    result = gather_tree((x * x) @ x.T)
    assert torch.equal(result, create_values(4, 2) ** 2 @ create_values(4, 2).T)
    gather_tree(x * x).sum().backward()
    assert torch.equal(local.grad, 2 * local)


@run_on_ranks(4)
def test_large_partial_sum_is_reduced_correctly(world_size):
    value = create_values(3, 100_001)
    assert torch.equal(
        gather_tree(fl.to_global(compute_shard(value, get_world_placement(), [P]), get_world_placement(), P)), value
    )


@run_on_ranks(2)
def test_unused_leaves_get_no_gradient_and_double_backward_works(world_size):
    used, unused = create_values(2).requires_grad_(), create_values(2).requires_grad_()
    tree = gather_tree(fl.to_global([used, unused, create_values(2)], get_world_placement(), S0))
    assert [leaf.requires_grad for leaf in tree] == [True, True, False]
    grad, unused_grad = torch.autograd.grad((tree[0] ** 3).sum(), [used, unused], create_graph=True, allow_unused=True)
    assert unused_grad is None and torch.equal(torch.autograd.grad(grad.sum(), used)[0], 6 * used)


@run_on_ranks(2)
def test_external_dtensors_keep_their_mesh(world_size):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    redistributed = fl.to_global(distribute_tensor(create_values(3, 4), mesh, [Shard(0)]), sbp=fl.sbp.split(-1))
    assert redistributed.device_mesh is mesh and redistributed.placements == (Shard(1),)
    assert fl.to_global(create_values(1), mesh, S0).device_mesh is mesh
    maximum = fl.to_global(DTensor.from_local(create_values(2) * dist.get_rank(), mesh, [Partial("max")]), sbp=B)
    assert maximum.placements == (Replicate(),) and torch.equal(maximum.to_local(), create_values(2))


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters,
    reason="dist.new_group has no sort_ranks parameter",
)
@run_on_ranks(4)
@pytest.mark.parametrize("ranks", [[3, 1, 0, 2], [2, 0], [[3, 0], [1, 2]]])
def test_shard_order_follows_rank_order(world_size, ranks):
    placement = fl.placement("cpu", ranks)
    sbp = [S0] * placement.ranks.ndim
    tensor = fl.to_global(compute_shard(create_values(7, 2), placement, sbp), placement, sbp)
    assert torch.equal(gather_tree(tensor), create_values(7, 2))
    assert dist.get_rank() not in placement.ranks or torch.equal(tensor.full_tensor(), create_values(7, 2))


@run_on_ranks(2)
def test_invalid_input_raises_on_every_rank(world_size):
    rank, x, placement = dist.get_rank(), create_values(2, 3), get_world_placement()
    global_tensor = fl.to_global(x, placement, S0)
    cases = [
        (r'tree\["b"\] is a tensor on rank 1 but not on rank 0', {"a": x, "b": x if rank else None}, placement, S0),
        (r"tree\[1\] is a tensor on rank 1", [global_tensor] * (rank + 1), placement, B),
        (r'tree\["a"\].*\(2, 3\) on rank 0 but \(2, 4\) on rank 1', {"a": create_values(2, 3 + rank)}, placement, S0),
        (r"\(2,\) on rank 0 but \(3,\) on rank 1", create_values(2 + rank), placement, B),
        ("same number of dims", x[0] if rank else x, placement, S1),
        ("dtype is float32 on rank 0 but float64", x.double() if rank else x, placement, S0),
        ("requires_grad is False on rank 0", x.clone().requires_grad_(bool(rank)), placement, S0),
        ("target is", x, placement, S1 if rank else S0),
        ("placement is local on rank 0", global_tensor if rank else x, placement, S0),
        (r"tree\[0\].*axis 2 is out of range", [x], placement, fl.sbp.split(2)),
        ("axis 2 is out of range", global_tensor, None, fl.sbp.split(2 * rank)),
        ("expected 1 sbp entries", x, placement, [S0, B]),
        ("expected 2 sbp entries", x, fl.placement("cpu", [[0, 1]]), S0),
        ("contains rank 2", x, fl.placement("cpu", [0, 1 + rank]), S0),
        ("requires both a placement and an sbp", x, placement, None),
        ("sbp must be", x, placement, "split"),
        ("placement must be", x, [0, 1], S0),
        ("dense tensor", x.to_sparse() if rank else x, placement, S0),
        ("pad them first", fl.Ragged(x, [0, 1, 2]), placement, S0),
    ]
    for message, *arguments in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            fl.to_global(*arguments)
    assert torch.equal(gather_tree(global_tensor), x.repeat(2, 1))

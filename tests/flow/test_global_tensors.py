import contextlib
import copy
import functools
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import feedline as fl
import feedline.flow as flow
from tests.mesh.layouts import S0, S1, B, P, compute_shard, create_values, get_world_placement, list_layouts
from tests.support.rank_pool import run_on_ranks


def assert_close(tensor, expected, message=""):
    assert tensor.is_global is True and tensor.is_local is False and isinstance(tensor, flow.Tensor), message
    assert tensor.shape == expected.shape and tensor.dtype == expected.dtype, message
    np.testing.assert_allclose(tensor.numpy(), expected.detach(), rtol=1e-4, atol=1e-5, err_msg=message)


def create_global_tensor(value, placement, sbp):
    return flow.tensor(compute_shard(value, placement, sbp)).to_global(placement, sbp)


@run_on_ranks(1, 2, pytest.param(4, marks=pytest.mark.slow))
def test_factories_support_all_layouts(world_size):
    for placement, sbp in list_layouts(world_size):
        layout = {"placement": placement, "sbp": sbp}
        ones = flow.ones(5, 3, dtype=flow.float64, requires_grad=True, **layout)
        random_tensors = [
            flow.rand(5, 3, **layout),
            flow.randn((5, 3), **layout),
            flow.randint(3, 2**40, (5, 3), **layout),
        ]
        zeros = [flow.zeros([5, 3], **layout), ones.new_zeros(5, 3), flow.new_zeros(ones)]
        for tensor in (ones, *random_tensors, *zeros, flow.empty(5, 3, **layout), ones.new_empty((5, 3))):
            assert (tensor.shape, tensor.placement, tensor.sbp, tensor.requires_grad) == (
                (5, 3),
                placement,
                sbp,
                tensor is ones,
            )
            assert (
                tensor.to_local().untyped_storage().nbytes()
                == compute_shard(create_values(5, 3), placement, sbp).numel() * tensor.itemsize
            )
        assert ones.is_leaf and (ones.numpy() == 1).all() and not any(tensor.numpy().any() for tensor in zeros)
        assert (
            zeros[1].dtype == flow.float64
            and 0 <= random_tensors[0].numpy().min() <= random_tensors[0].numpy().max() < 1
        )
        for tensor in random_tensors:
            full_tensor = torch.from_numpy(tensor.numpy())
            assert len(full_tensor.unique()) == 15
            assert P in sbp or torch.equal(tensor.to_local(), compute_shard(full_tensor, placement, sbp))
        assert_close(
            flow.tensor(create_values(5, 3) + dist.get_rank() - placement.ranks.flat[0], **layout), create_values(5, 3)
        )


@run_on_ranks(2)
def test_random_tensors_are_seeded_and_differ_between_calls(world_size):
    def sample_twice(**options):
        return [flow.randn(4, placement=get_world_placement(), sbp=S0, **options).tolist() for _ in range(2)]

    flow.manual_seed(7)
    first = sample_twice()
    flow.manual_seed(7)
    assert first == sample_twice() and first[0] != first[1] and first[0][:2] != first[0][2:]
    assert sample_twice(generator=flow.Generator().manual_seed(1)) == sample_twice(
        generator=flow.Generator().manual_seed(1)
    )


@run_on_ranks(2)
def test_initializers_and_dropout_keep_replicas_equal(world_size):
    for sbp in (S0, B, P):
        x = flow.empty(64, 2, placement=get_world_placement(), sbp=sbp)
        assert (flow.nn.init.constant_(x, 3).numpy() == 3).all()
        assert 1 <= flow.nn.init.uniform_(x, 1, 2).numpy().min() <= x.numpy().max() <= 2
        for sampled in (x, functional.dropout(x), flow.randn_like(x), flow.multinomial(x, 1)):
            full_tensor = torch.from_numpy(sampled.numpy())
            assert not torch.equal(full_tensor[:32], full_tensor[32:])
            assert P in sampled.sbp or torch.equal(
                sampled.to_local(), compute_shard(full_tensor, get_world_placement(), sampled.sbp)
            )


@run_on_ranks(1, 2, pytest.param(4, marks=pytest.mark.slow))
def test_to_global_preserves_value_and_gradient_has_leaf_layout(world_size):
    cases = list_layouts(world_size)
    for source, target in zip(cases, cases[3:] + cases[:3]):
        x = create_global_tensor(create_values(5, 3), *source).requires_grad_()
        y = x.to_global(*target)
        assert (y.placement, y.sbp) == target
        assert_close(y, create_values(5, 3))
        for _ in range(2):
            (y * y).sum().backward(retain_graph=True)
        assert (x.grad.placement, x.grad.sbp) == source
        assert_close(x.grad, 4 * create_values(5, 3))


@run_on_ranks(2)
def test_gradients_flow_between_local_and_global_tensors(world_size):
    x = flow.ones(2 + dist.get_rank(), requires_grad=True)
    y = x.to_consistent(get_world_placement(), S0)
    assert y.shape == flow.Size([5]) and y.is_consistent is True
    (y.to_global(sbp=B).to_local() * 3).sum().backward()
    assert type(x.grad) is flow.Tensor and x.grad.tolist() == [3] * len(x)
    assert type(fl.to_local({"y": y})["y"]) is torch.Tensor


def assign_elements(x, to_global):
    x = x.clone()
    x[1:4] = to_global(create_values(3, 4))
    x[0, 1:] = 7
    x[x > 11] = 0
    x.T[2][3:].mul_(2)
    x.index_add_(0, to_global(torch.tensor([4, 4])), to_global(create_values(2, 4)))
    return x


OPERATIONS = {
    "arithmetic": lambda x, to_global: (x + 1) * x / 2 - x.exp(),
    "in place": lambda x, to_global: x.clone().add_(1).mul_(x).clamp_(max=3).unsqueeze_(0),
    "view in place": lambda x, to_global: (x * 2).view(5, 2, 2).relu_(),
    "cast": lambda x, to_global: x.double() + x.long(),
    "matmul": lambda x, to_global: flow.matmul(x, x.T) @ x,
    "linear": lambda x, to_global: functional.linear(x, to_global(create_values(3, 4)), to_global(create_values(3))),
    "flatten": lambda x, to_global: flow.flatten(x).view(2, -1).reshape(10, 2),
    "view": lambda x, to_global: x.view(5, 2, 2).flatten(1),
    "expand": lambda x, to_global: x[:, None].expand(2, -1, 3, 4),
    "mean": lambda x, to_global: x.mean() + x.mean(0) + x.var(),
    "min and max": lambda x, to_global: x.max() + x.min(0).values + x.argmax() + x.norm(torch.inf),
    "cross entropy": lambda x, to_global: functional.cross_entropy(x, to_global(torch.tensor([0, 1, -100, 3, 1]))),
    "class weights": lambda x, to_global: functional.cross_entropy(
        x, to_global(torch.tensor([0, 1, 0, 3, 3])), to_global(create_values(4))
    ),
    "squared error": lambda x, to_global: functional.mse_loss(x, to_global(create_values(5, 4))),
    "index": lambda x, to_global: x[to_global(torch.tensor([4, 0, 4]))] + x[[1, 2, 3]] + x[2],
    "embedding": lambda x, to_global: functional.embedding(to_global(torch.tensor([4, 0, 4])), x),
    "mask": lambda x, to_global: x[x > 1],
    "item": lambda x, to_global: x * x.sum().item() * flow.equal(x, x),
    "assign": assign_elements,
    "cat": lambda x, to_global: flow.cat([x, x.flip(0)]).cumsum(0),
    "convolution": lambda x, to_global: functional.conv2d(x.view(5, 1, 2, 2), x.view(5, 1, 2, 2), x[:, 0], padding=1),
    "pooling": lambda x, to_global: functional.max_pool2d(x.view(5, 1, 2, 2), 2),
    "batch norm": lambda x, to_global: functional.batch_norm(x, None, None, training=True) * x,
    "scans": lambda x, to_global: x.cumsum(-1) + x.logcumsumexp(-2) + x.cummax(-1).values + x.cumprod(-2) / 100,
    "logsumexp": lambda x, to_global: x + x.logsumexp(0, keepdim=True) + x[None].logsumexp((-1, 0), keepdim=True),
    "any": lambda x, to_global: x * (x > 0).any(0).float() + (x > 0).any(1).sum(),
    "Python scalar, then 0-d tensor": lambda x, to_global: (x + 1) * (x + to_global(torch.ones(2).long()).max()),
    "0-d tensor, then Python scalar": lambda x, to_global: (x - to_global(torch.ones(2).double()).max()) * (x - 0.5),
    "transpose in place": lambda x, to_global: x.clone().transpose_(0, 1),
    "constant gradient": lambda x, to_global: torch.copysign(x.new_ones(5, 4), x),
    "group norm": lambda x, to_global: functional.group_norm(
        x[..., None], 1, to_global(create_values(4)), to_global(create_values(4))
    ),
    "channel shuffle": lambda x, to_global: functional.channel_shuffle(x[..., None], 2),
    "select": lambda x, to_global: x.select(-1, 1).sum() + x.select(-2, 1) + x.to(torch.float32, False, True),
    "gather": lambda x, to_global: x.gather(-1, to_global(torch.tensor([[3, 0], [1, 1], [2, 0], [0, 3]]))),
    "affine placement_2d": lambda x, to_global: functional.affine_grid(
        x[:, :3, None].expand(5, 3, 2).mT, (5, 1, 2, 2), True
    ),
}


@run_on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
@pytest.mark.parametrize("name", OPERATIONS)
def test_operators_match_single_process_values_and_gradients(world_size, name):
    value = create_values(5, 4).sin().mul(3).requires_grad_()
    expected = OPERATIONS[name](value, lambda constant: constant)
    (expected**2).sum().backward()
    placement_2d, subset_placement = fl.placement("cpu", [[0, 1], [2, 3]]), fl.placement("cpu", [1, 3])
    cases = [(get_world_placement(), [sbp]) for sbp in (S0, S1, B, P)]
    for placement, sbp in (
        cases
        if world_size == 2
        else [cases[0], (placement_2d, [S0, S1]), (placement_2d, [P, S0]), (subset_placement, [S0])]
    ):
        x = create_global_tensor(value.detach(), placement, sbp).requires_grad_()
        constant_sbp = [S0 if entry == S0 else B for entry in sbp]
        result = OPERATIONS[name](x, lambda constant: create_global_tensor(constant, placement, constant_sbp))  # noqa: B023
        assert_close(result, expected, f"{sbp} on {placement}")
        (result**2).sum().backward()
        assert_close(x.grad, value.grad, f"gradient, {sbp} on {placement}")


@run_on_ranks(2)
def test_global_tensors_work_in_inference_mode(world_size):
    x = create_global_tensor(create_values(5, 2), get_world_placement(), [S0]).requires_grad_()
    with torch.inference_mode():
        y = x.view(-1).to_global(sbp=B) + flow.ones(10, placement=get_world_placement(), sbp=B).mul_(2)
        assert_close(y, create_values(10) + 2)
    assert not y.requires_grad


@run_on_ranks(2)
def test_global_module_training_matches_single_process(world_size):
    nn = flow.nn
    flow.manual_seed(0)
    reference_model = nn.Sequential(
        nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 8)
    )
    reference_model[5].weight = reference_model[4].weight
    model = flow.to_global(copy.deepcopy(reference_model), get_world_placement(), B).double()
    assert model[5].weight is model[4].weight
    images, labels = torch.randn(5, 1, 3, 3).double(), torch.arange(5)
    batch = flow.to_global(
        [compute_shard(images, get_world_placement(), [S0]), compute_shard(labels, get_world_placement(), [S0])],
        get_world_placement(),
        S0,
    )
    for network, (x, y) in ((reference_model.double(), (images, labels)), (model, batch)):
        optimizer = flow.optim.Adam(network.parameters(), lr=0.1, eps=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(network(x), y).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
    buffer = io.BytesIO()
    flow.save(model.state_dict(), buffer)
    restored = copy.deepcopy(model)
    nn.init.zeros_(restored[0].weight)
    restored.load_state_dict(flow.load(io.BytesIO(buffer.getvalue())))
    for name, expected in reference_model.state_dict().items():
        assert_close(restored.state_dict()[name], expected, name)


@run_on_ranks(2)
def test_invalid_input_raises_on_every_rank(world_size):
    placement, rank = get_world_placement(), dist.get_rank()
    x = flow.ones(2, 2, placement=placement, sbp=S0)
    cases = {
        r"shape \(2,\).* on rank 0 but of shape \(3,\)": lambda: flow.rand(2 + rank, placement=placement, sbp=B),
        "axis 1 is out of range": lambda: flow.ones(2, placement=placement, sbp=fl.sbp.split(rank)),
        "expected 1 sbp entries": lambda: flow.zeros(2, placement=placement, sbp=[B, B]),
        "both a placement and an sbp": lambda: flow.empty(2, placement=placement),
        "not both": lambda: flow.empty(2, device="cpu", placement=placement, sbp=B),
        "a global tensor and a local one": lambda: flow.ones(2, 2) + x,
        "its module": lambda: flow.nn.Linear(2, 2)(x),
        "move one with to_global": lambda: x + x.to_global(fl.placement("cpu", [0])),
        "size of tensor a": lambda: x + x.new_ones(3, 3),
    }
    for message, call in cases.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert x.sum().item() == 4 and "sbp.split(0)" in repr(x)


@run_on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
@pytest.mark.parametrize("mask", [None, (3, 3), (1, 4, 3, 3), (5, 1, 3, 3), "grouped"])
def test_attention_supports_all_layouts(world_size, mask):
    def compute_attention(x, to_global):
        if mask == "grouped":
            return functional.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
        return functional.scaled_dot_product_attention(x, x * 2, x + 1, mask and to_global(create_values(*mask).sin()))

    value = create_values(5, 4, 3, 6).sin().requires_grad_()
    expected = compute_attention(value, lambda constant: constant)
    (expected**2).sum().backward()
    cases = [(get_world_placement(), [sbp]) for sbp in (S0, S1, fl.sbp.split(3), P)]
    for placement, sbp in cases if world_size == 2 else [cases[0], (fl.placement("cpu", [[0, 1], [2, 3]]), [S0, S1])]:
        x = flow.tensor(value, placement=placement, sbp=sbp, requires_grad=True)
        result = compute_attention(x, functools.partial(flow.tensor, placement=placement, sbp=[B] * len(sbp)))
        assert_close(result, expected, f"{sbp} on {placement}")
        assert (world_size, sbp) != (2, [S0]) or result.sbp == (S0,)
        (result**2).sum().backward()
        assert_close(x.grad, value.grad, f"gradient, {sbp} on {placement}")


@run_on_ranks(2)
def test_new_tensor_without_split_dim_is_broadcast(world_size):
    x = flow.ones(4, 4, placement=get_world_placement(), sbp=S1)
    assert [x.new_zeros(shape).sbp for shape in ((), (3,), (3, 3))] == [(B,), (B,), (S1,)]


@run_on_ranks(2)
def test_normal_accepts_placement_and_sbp(world_size):
    x = flow.normal(100, 2, (64,), placement=get_world_placement(), sbp=S0)
    assert x.sbp == (S0,) and len(x.unique()) > 32 and x.min() > 80 and flow.normal(x, 1).is_global


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions retry in-place operators on full tensors")
@run_on_ranks(2)
def test_kernel_error_on_one_rank_does_not_start_a_collective(world_size):
    x = flow.tensor([6, 6], placement=get_world_placement(), sbp=S0)
    divisor = flow.tensor([2, 0], placement=get_world_placement(), sbp=S0)
    for divide in (x.div, x.clone().div_):
        with pytest.raises(RuntimeError, match="ZeroDivision") if dist.get_rank() else contextlib.nullcontext():
            divide(divisor, rounding_mode="floor")
    assert x.tolist() == [6, 6]

import collections
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.batch import transfer
from tests.support import strategies
from tests.support.helpers import assert_same, run_python

any_tensors = st.sampled_from(strategies.TORCH_DTYPES).flatmap(
    lambda dtype: strategies.generate_tensors(dtype, strategies.shapes)
)


class Graph:
    """Has an in-place `to` method, like the batches of graph libraries."""

    def __init__(self):
        self.store = {"edges": torch.ones(1)}

    def to(self, device):
        self.store["edges"] = self.store["edges"].to(device)


def test_to_method_is_called_on_a_copy():
    graph = Graph()
    assert fl.to_device([graph], "meta")[0].store["edges"].is_meta
    assert graph.store["edges"].is_cpu


def test_modules_move_in_place_unless_ignored():
    tree = {
        "moved": torch.nn.Linear(1, 1),
        "deep": {"ignored": torch.nn.Linear(1, 1)},
        "set": {1},
        "cls": torch.nn.Linear,
    }
    result = fl.to_device(tree, "meta", ignore_keys=["ignored"])
    assert result == tree and tree["moved"].weight.is_meta and tree["deep"]["ignored"].weight.is_cpu


def test_dtype_does_not_cast_integer_tensors():
    result = fl.to_device({"ids": torch.tensor([50_001]), "x": torch.ones(1)}, "cpu", dtype=torch.float16)
    assert_same(result, {"ids": torch.tensor([50_001]), "x": torch.ones(1, dtype=torch.float16)})


def test_device_is_required():
    with pytest.raises(TypeError, match="device"):
        fl.to_device([], None)


@given(st.lists(any_tensors, max_size=6))
def test_coalesced_copies_equal_their_sources(tensors):
    copies = transfer.copy_coalesced(tensors, torch.device("cpu"))
    assert_same([copies[id(tensor)][1] for tensor in tensors], tensors)


def test_coalesced_copies_are_independent():
    sources = [torch.ones(2, 2), torch.ones(20_000)]
    (_, small), (_, large) = transfer.copy_coalesced(sources, torch.device("cpu")).values()
    loss = (torch.ones(2, 2, requires_grad=True) * small).sum()
    large.add_(1)
    loss.backward()
    torch.save(small, saved := io.BytesIO())
    assert saved.tell() < 5000 and sources[1].max() == 1


def test_async_copy_distinguishes_tensors_created_on_access():
    class LazyTensorDict(collections.UserDict):
        def __getitem__(self, key):
            return torch.as_tensor(self.data[key])

    tree = [LazyTensorDict({size: [0.0] * size for size in range(first, first + 20)}) for first in (1, 30)]
    copied_tree = next(fl.CudaFetcher([tree], "meta"))
    assert all(len(node[size]) == size for node in copied_tree for size in node)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("layout", ["strided", "sparse_coo", "sparse_csr", "sparse_csc", "jagged", "nested"])
def test_dense_components_cover_every_layout(layout):
    dense = torch.ones(2, 2)
    if layout in ("jagged", "nested"):
        tensor = torch.nested.nested_tensor(list(dense), layout=torch.jagged if layout == "jagged" else None)
    else:
        tensor = dense if layout == "strided" else dense.to_sparse(layout=getattr(torch, layout))
    components = transfer._get_dense_components(tensor)
    assert all(component.layout is torch.strided and not component.is_nested for component in components)
    assert sum(component.sum() for component in components if component.is_floating_point()) == 4


def test_only_small_plain_tensors_are_coalesced():
    small = torch.ones(2)
    ineligible_tensors = [
        torch.ones(1 << 20),
        torch.ones(1, requires_grad=True),
        torch.ones(2, 2).T,
        torch.ones(1).to_sparse(),
    ]
    assert [id(leaf) for leaf in transfer.get_small_host_tensors([small, small, *ineligible_tensors])] == [id(small)]


@pytest.mark.cuda
@given(st.lists(any_tensors, max_size=8))
def test_tensors_round_trip_through_gpu(tensors):
    moved = fl.to_device(tensors, "cuda")
    assert all(tensor.is_cuda for tensor in moved)
    assert_same(fl.to_device(moved, "cpu"), tensors)


@pytest.mark.cuda
def test_copy_from_gpu_is_synchronized():
    result = torch.zeros(1 << 20, device="cuda")
    torch.cuda._sleep(200_000_000)
    assert fl.to_device([result.add_(1)], "cpu")[0].min() == 1


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_transfer_to_gpu_1_creates_no_context_on_gpu_0():
    code = """
        import torch, feedline as fl
        fl.to_device([torch.ones(2) for _ in range(9)], "cuda:1")
        list(fl.DataLoader([torch.ones(1 << 18)] * 4, device="cuda:1"))
        print(torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(code).strip() == "False"

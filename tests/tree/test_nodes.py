"""Every container type in the corpus, tested with every tree operation."""

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.batch import transfer
from tests.support.corpus import CORPUS, TaggedList
from tests.support.helpers import assert_same

VALUES = [1.0, 2.0, 3.0]


@pytest.fixture(params=CORPUS)
def container_name(request):
    return request.param


@pytest.fixture
def container_case(container_name):
    create_node, get_tensor = CORPUS[container_name]
    node = create_node(torch.tensor(VALUES))
    yield node, get_tensor
    assert_same(get_tensor(node), torch.tensor(VALUES))  # no operation mutates its input


def double_tensor(leaf):
    return leaf * 2 if isinstance(leaf, torch.Tensor) else leaf


OPERATIONS = {
    "tree_map": (lambda tree: fl.tree_map(double_tensor, tree), torch.tensor(VALUES) * 2),
    "tree_map of two trees": (
        lambda tree: fl.tree_map(lambda a, b: double_tensor(b), tree, tree),
        torch.tensor(VALUES) * 2,
    ),
    "to_dtype": (lambda tree: fl.to_dtype(tree, torch.float64), torch.tensor(VALUES).double()),
    "to_device": (lambda tree: fl.to_device(tree, "meta"), torch.empty(3, device="meta")),
    "to_device with dtype": (lambda tree: fl.to_device(tree, "cpu", dtype=torch.half), torch.tensor(VALUES).half()),
    "CudaFetcher": (lambda tree: next(fl.CudaFetcher([tree], "cpu")), torch.tensor(VALUES)),
    "to_ndarray": (fl.to_ndarray, np.array(VALUES, np.float32)),
    "ndarray round trip": (lambda tree: fl.to_tensor(fl.to_ndarray(tree)), torch.tensor(VALUES)),
    "unsqueeze and squeeze": (lambda tree: fl.squeeze(fl.unsqueeze(tree, -1), -1), torch.tensor(VALUES)),
    "zeros_like": (fl.zeros_like, torch.zeros(3)),
    "to_list": (fl.to_list, VALUES),
    "get_tensor_data": (fl.get_tensor_data, torch.tensor(VALUES)),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_preserves_container_type(container_case, operation):
    node, get_tensor = container_case
    apply_operation, expected = OPERATIONS[operation]
    result = apply_operation({"outer": node})["outer"]
    assert type(result) is type(node)
    assert_same(get_tensor(result), expected)


def test_equal_compares_leaves_of_every_container(container_name, container_case):
    create_node, _ = CORPUS[container_name]
    assert fl.equal(container_case[0], create_node(torch.tensor(VALUES)))
    assert not fl.equal(container_case[0], create_node(torch.tensor([1.0, 2.0, 4.0])))


def test_collate_stacks_leaves_of_every_container(container_name, container_case):
    node, get_tensor = container_case
    if container_name in ("packed", "ragged"):
        with pytest.raises(TypeError, match="already a batch"):
            fl.collate([node, node])
    else:
        assert_same(get_tensor(fl.collate([node, node])), torch.tensor([VALUES, VALUES]))


def test_encode_rejects_containers_that_do_not_round_trip(container_name, container_case):
    if container_name in ("dict", "list", "tuple", "ordered", "ragged"):
        assert_same(fl.decode(fl.encode(container_case[0])), container_case[0])
    else:
        with pytest.raises(TypeError, match=r"tree\[0\]"):
            fl.encode([container_case[0]])


def test_container_is_transferred_from_worker(container_name, container_case):
    node, get_tensor = container_case
    if container_name in ("proxy", "tuple subclass", "torchtext"):  # unpicklable: must raise, not hang
        with pytest.raises((TypeError, KeyError, AttributeError, RecursionError)):
            list(fl.DataLoader([node], None, collate_fn=lambda sample: sample, num_workers=1))
    else:
        (result,) = fl.DataLoader([node], None, collate_fn=lambda sample: sample, num_workers=1)
        assert_same(get_tensor(result), torch.tensor(VALUES))


@pytest.mark.cuda
def test_container_moves_to_gpu_and_pinned_memory(container_case):
    node, get_tensor = container_case
    tree = [node, torch.ones(1), torch.ones(2), torch.ones(3)]
    assert get_tensor(fl.to_device(tree, "cuda")[0]).is_cuda
    assert_same(get_tensor(fl.to_device(tree, "cuda")[0]), torch.tensor(VALUES))
    assert get_tensor(transfer.pin_tree(node)).is_pinned()


def move_to_meta(container_name):
    return fl.to_device(CORPUS[container_name][0](torch.tensor(VALUES)), "meta")


def test_to_device_preserves_extra_attributes():
    assert move_to_meta("defaultdict").default_factory is list
    assert move_to_meta("tagged list").tag == "tag"
    assert move_to_meta("deque").maxlen == 3
    assert move_to_meta("writable").name == "name"
    assert move_to_meta("registered").unit == "meters"
    assert move_to_meta("model output")["last_hidden_state"].is_meta
    assert move_to_meta("tensordict").device.type == "meta"
    assert move_to_meta("ragged").offsets.is_meta
    assert move_to_meta("packed").sorted_indices.is_meta and move_to_meta("packed").batch_sizes.is_cpu


def test_pin_tree_preserves_list_subclass():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    result = transfer.pin_tree(TaggedList([Pinnable()], "tag"))
    assert (type(result), result, result.tag) == (TaggedList, ["pinned"], "tag")


def test_to_device_preserves_torchtext_dataset():
    batch = CORPUS["torchtext"][0](torch.tensor(VALUES))
    result = fl.move_data_to_device(batch, "meta")
    assert result is not batch and result.dataset is batch.dataset
    assert result.text[1].is_meta and not hasattr(result, "absent")


@pytest.mark.parametrize(("container_name", "attribute"), [("ragged", "offsets"), ("packed", "batch_sizes")])
def test_to_dtype_skips_index_tensors(container_name, attribute):
    assert (
        getattr(fl.to_dtype(CORPUS[container_name][0](torch.tensor(VALUES)), torch.half), attribute).dtype
        == torch.int64
    )

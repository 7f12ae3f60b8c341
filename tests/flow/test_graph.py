import pytest
import torch

import feedline.flow as flow
from tests.mesh.layouts import S0, B, create_values, get_world_placement, list_layouts
from tests.support.rank_pool import run_on_ranks


class FactoryGraph(flow.nn.Graph):
    def build(self, placement, sbp):
        layout = {"placement": placement, "sbp": sbp}
        ones = flow.ones(5, 3, **layout)
        random_tensors = [
            flow.rand(5, 3, **layout),
            flow.randn(5, 3, **layout),
            flow.randint(0, 2**40, (5, 3), **layout),
        ]
        return ones, flow.zeros(5, 3, **layout), ones.new_zeros((5, 3)), flow.empty(5, 3, **layout), *random_tensors


@run_on_ranks(pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(4, marks=pytest.mark.slow))
def test_factories_support_all_layouts_and_resample_on_each_call(world_size):
    graph = FactoryGraph()
    for placement, sbp in list_layouts(world_size):
        first, second = graph(placement, sbp), graph(placement, sbp)
        assert all((tensor.shape, tensor.placement, tensor.sbp) == ((5, 3), placement, sbp) for tensor in first)
        assert [tensor.numpy().sum() for tensor in first[:3]] == [15, 0, 0]
        assert all((a.numpy() != b.numpy()).all() for a, b in zip(first[4:], second[4:]))


class TrainingGraph(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        optimizer = flow.optim.SGD(model.parameters(), lr=0.01)
        self.add_optimizer(optimizer, lr_sch=flow.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))

    def build(self, x):
        if x.is_global:
            x = x.to_global(flow.placement.all("cpu"), flow.sbp.split(0))
        loss = self.model(x).pow(2).mean()
        loss.backward()
        return loss


@run_on_ranks(2)
def test_graph_trains_on_local_and_global_tensors(world_size):
    models = []
    for _ in range(3):
        flow.manual_seed(0)
        models.append(flow.nn.Sequential(flow.nn.Linear(2, 3), flow.nn.Tanh()))
    local_graph, global_graph = (
        TrainingGraph(models[0]),
        TrainingGraph(flow.to_global(models[1], get_world_placement(), B)),
    )
    x = create_values(5, 2) / 9
    for learning_rate in (0.01, 0.005, 0.0025):
        models[2].zero_grad()
        loss = models[2](x).pow(2).mean()
        loss.backward()
        torch.optim.SGD(models[2].parameters(), lr=learning_rate).step()
        assert local_graph(flow.tensor(x)).numpy() == pytest.approx(loss.item())
        assert global_graph(flow.tensor(x, placement=get_world_placement(), sbp=B)).numpy() == pytest.approx(
            loss.item()
        )


@run_on_ranks(2)
def test_gradients_flow_through_graph_with_global_inputs(world_size):
    class GramMatrixGraph(flow.nn.Graph):
        def build(self, x):
            return flow.matmul(x, x.T).to_global(sbp=B), x.new_zeros(2), x.sbp

    x = flow.ones(3, 2, placement=get_world_placement(), sbp=S0, requires_grad=True)
    gram_matrix, zeros, sbp = GramMatrixGraph()(x)
    gram_matrix.sum().backward()
    assert x.grad.tolist() == [[6, 6]] * 3 and zeros.sbp == sbp == (S0,)


@run_on_ranks(1)
def test_local_operations_compile_to_one_graph(world_size):
    graphs = []

    class RandomGraph(flow.nn.Graph):
        @staticmethod
        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        def build(self, x):
            return flow.flatten(x * 2).relu() + flow.rand(x.shape[0] * 2) + x.new_zeros(1)

    graph, x = RandomGraph(), flow.ones(2, 2)
    first, second = graph(x), graph(x)
    assert type(first) is flow.Tensor and (first >= 2).all() and not torch.equal(first, second)
    assert len(graphs) == 1


@run_on_ranks(1)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_results_are_correct_across_graph_breaks_and_calls(world_size, backend):
    class GraphWithBreaks(flow.nn.Graph):
        def build(self, x):
            y = (x * 2).to_global(flow.placement("cpu", [0]), flow.sbp.split(0))
            y += 1
            constants = flow.zeros(1, requires_grad=True) - flow.ones(1, requires_grad=True)
            return (y.to_local() + 3).view(flow.Size([2, 1])) * x.sum().item() + constants

    class GraphWithoutBreaks(flow.nn.Graph):
        def build(self, x):
            return flow.nn.functional.relu(x.T) * 2 + 0 * x.data

    GraphWithBreaks.backend = GraphWithoutBreaks.backend = backend
    with_breaks, without_breaks, x = (
        GraphWithBreaks(),
        GraphWithoutBreaks(),
        flow.tensor([1.0, 2.0], requires_grad=True),
    )
    assert [with_breaks(without_breaks(x)).tolist() for _ in range(3)] == [[[47], [71]]] * 3
    with_breaks(without_breaks(x)).sum().backward()
    assert x.grad.tolist() == [24, 24]


def test_graph_without_build_raises():
    with pytest.raises(TypeError, match="build"):
        flow.nn.Graph()

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import blocked_stream


def test_capture_runs_nothing_and_replay_sees_new_inputs():
    x, calls, graph = torch.ones(70, 70, device="npu"), torch.zeros((), device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        calls += 1
        y = F.layer_norm(x @ x, (70,)) + x.cumsum(0)
    assert calls.item() == 0 and not torch.npu.is_current_stream_capturing()
    for _ in range(2):
        x.normal_()
        torch.npu.empty_cache()
        with blocked_stream():
            graph.replay()
        assert_close(y, F.layer_norm(x @ x, (70,)) + x.cumsum(0))
    assert calls.item() == 2


def test_each_replay_draws_the_numbers_that_eager_calls_would():
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        noise = F.dropout(torch.randn(50, device="npu"))
    replayed = [(graph.replay(), noise.clone())[1] for _ in range(3)]
    torch.manual_seed(0)
    assert_close(replayed, [F.dropout(torch.randn(50, device="npu")) for _ in range(3)], rtol=0, atol=0)
    assert not torch.equal(replayed[0], replayed[1])


def test_a_capture_follows_events_to_other_streams():
    x, side, graph = torch.zeros(9, device="npu"), torch.npu.Stream(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x += 1
        torch.npu.current_stream().wait_stream(side)
        x *= 3
    graph.replay(), graph.replay()
    assert x.tolist() == [12] * 9


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda x: torch.npu.synchronize()]
)
def test_a_host_synchronization_inside_a_capture_raises(wait):
    x = torch.ones(1, device="npu")
    with pytest.raises(RuntimeError, match="being captured"), torch.npu.graph(torch.npu.NPUGraph()):
        wait(x)
    assert (x + 1).item() == 2


def test_misuse_is_refused():
    graph = torch.npu.NPUGraph()
    for call, message in [
        (graph.replay, "has been captured"),
        (graph.capture_begin, "other than the default"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.warns(UserWarning, match="graph is empty"), torch.npu.graph(graph):
        pass
    with pytest.raises(RuntimeError, match="captured already"), torch.npu.graph(graph):
        pass
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_graphs_share_a_pool_and_free_it_when_they_go():
    torch.npu.empty_cache()
    before, pool, graphs = torch.npu.memory_reserved(), torch.npu.graph_pool_handle(), []
    for _ in range(3):
        graphs.append(torch.npu.NPUGraph())
        with torch.npu.graph(graphs[-1], pool):
            torch.ones(2**22, device="npu")
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == before + 2**24
    graphs.pop().replay()
    graphs.clear()
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == before


def test_the_accelerator_graph_where_pytorch_has_it():
    if not hasattr(torch.accelerator, "Graph"):
        pytest.skip("this PyTorch has no torch.accelerator.Graph")
    x, graph = torch.zeros(3, device="npu"), torch.accelerator.Graph()
    with torch.Stream(), graph:
        x += 1
    graph.replay(), graph.replay()
    assert x.tolist() == [2] * 3


def test_graphed_modules_train_like_eager_ones():
    eager = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).npu() for _ in range(2)]
    samples = ((torch.zeros(4, 8, device="npu"),), (torch.zeros(4, 8, device="npu", requires_grad=True),))
    graphed = torch.npu.make_graphed_callables(tuple(copy.deepcopy(eager)), samples)
    batches = torch.randn(4, 4, 8, device="npu")
    models = [torch.nn.Sequential(*layers) for layers in (eager, graphed)]
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, batch in enumerate(batches):
            model(batch).square().sum().backward()
            if step % 2:
                optimizer.step(), optimizer.zero_grad()
    assert_close(*(model.state_dict() for model in models))

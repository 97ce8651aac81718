"""A replay draws what the same calls would have drawn eagerly."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import captured


def noise(generator=None):
    return torch.rand(16, device="npu", generator=generator)


def forked(generator):
    with torch.random.fork_rng([0], device_type="npu"):
        once = noise()
    return [once, noise(), noise()]


def only_forked(generator):
    with torch.random.fork_rng([0], device_type="npu"):
        return [noise()]


def reseeded(generator):
    first = noise()
    torch.manual_seed(0)
    return [first[:0], noise(), noise()]


def skipping_ahead(generator):
    first = noise(generator)
    generator.set_offset(generator.get_offset() + 400)
    return [first, noise(generator), noise()]


def checkpointed(generator):
    x = torch.ones(1000, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    return [y.detach(), noise(), *torch.autograd.grad(y.sum(), x), noise()]


@pytest.mark.parametrize("body", [forked, only_forked, reseeded, skipping_ahead, checkpointed])
def test_replays_draw_as_eager_calls_do(body):
    generator = torch.Generator("npu").manual_seed(3)
    graph, results = captured(lambda: body(generator))
    replayed = [(graph.replay(), [result.clone() for result in results])[1] for _ in range(3)]
    torch.manual_seed(0), generator.manual_seed(3)
    assert_close(replayed, [body(generator) for _ in range(3)], rtol=0, atol=0)


def test_a_backward_graph_recomputes_the_mask_of_its_forward_graph():
    x = torch.ones(1000, device="npu", requires_grad=True)
    forward, y = captured(lambda: checkpoint(F.dropout, x, use_reentrant=False))
    backward, (gradient,) = captured(lambda: torch.autograd.grad(y.sum(), x))
    masks = []
    for _ in range(2):
        forward.replay(), noise(), backward.replay()
        assert torch.equal(gradient, y)
        masks.append(gradient.clone())
    assert not torch.equal(*masks)


def test_another_seed_during_capture_is_refused():
    with pytest.raises(RuntimeError, match="another seed"):
        captured(lambda: torch.npu.manual_seed(6))
    assert torch.npu.initial_seed() == 0


def test_a_registered_generator_advances_with_each_replay():
    graph, generator = torch.npu.NPUGraph(), torch.Generator("npu")
    graph.register_generator_state(generator)
    with torch.npu.graph(graph):
        assert torch.npu.NPUGraph.get_currently_capturing_graph() is graph
        noise(generator)
    graph.replay(), graph.replay()
    assert generator.get_offset() == 8
    with pytest.raises(RuntimeError, match="npu generator"):
        graph.register_generator_state(torch.Generator())
    with pytest.raises(RuntimeError, match="not being captured"):
        torch.npu.NPUGraph.get_currently_capturing_graph()

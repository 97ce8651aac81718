"""The launches that a graph holds: their memory, their arguments, and those that run Python."""

import threading

import pytest
import torch
from torch.testing import assert_close

from anypu._native import C
from support import blocked_stream, captured


def filled(value, count=9000):
    return torch.full((count,), float(value), device="npu")


@pytest.mark.parametrize("empties_cache", [False, True])
def test_a_graph_keeps_the_pinned_memory_that_it_copies_from(empties_cache):
    result = filled(0, 64)
    graph, _ = captured(lambda: result.copy_(torch.full((64,), 2.0).pin_memory(), non_blocking=True))
    if empties_cache:
        torch.npu.host_empty_cache()
    others = [torch.full((64,), -9.0).pin_memory() for _ in range(32)]
    graph.replay()
    assert result.unique().tolist() == [2.0]
    held = torch.npu.host_memory_stats()["active_requests.current"]
    graph.reset()
    assert torch.npu.host_memory_stats()["active_requests.current"] == held - 1 >= len(others)


def test_replaying_after_an_input_was_unmapped_is_named():
    x = filled(1, 1 << 23)
    graph, _ = captured(x.neg)
    graph.replay()
    del x
    torch.npu.empty_cache()
    with pytest.raises(RuntimeError, match="aten::neg uses a tensor that has been freed"):
        graph.replay()


def test_rebinding_changes_later_replays_and_not_queued_ones():
    x, first, second = filled(0), filled(1), filled(10)
    graph, _ = captured(lambda: x.add_(first, alpha=1.0))
    assert graph._graph.launches() == ["aten::add_.Tensor"]
    with blocked_stream():
        graph.replay()
        graph._graph.rebind(0, "other", second)
        graph.replay()
        graph._graph.rebind(0, "alpha", 0.5)
        graph.replay()
    assert x.unique().tolist() == [1 + 10 + 5]


@pytest.mark.parametrize(
    ("index", "argument", "make", "message"),
    [
        (1, "self", lambda: filled(1), "none at 1"),
        (0, "input", lambda: filled(1), "no argument 'input'"),
        (0, "self", lambda: filled(1, 8), "must keep its sizes"),
        (0, "self", lambda: filled(1).int(), "must stay a tensor of Float"),
        (0, "self", lambda: filled(1).cpu(), "from one npu tensor to another"),
        (0, "self", lambda: filled(1).to("npu:1"), "must stay on npu:0"),
        (0, "dim", lambda: 1, "cannot be changed"),
    ],
)
def test_a_rebinding_that_would_change_the_results_is_refused(index, argument, make, message):
    x = filled(1)
    graph, sums = captured(lambda: x.cumsum(0))
    with pytest.raises((RuntimeError, IndexError), match=message):
        graph._graph.rebind(index, argument, make())
    graph.replay()
    assert sums[-1].item() == 9000


def scale(target, source, factor):
    target.copy_(source * factor)


def test_a_python_launch_runs_in_stream_order_on_the_streams_thread():
    x, y, threads = filled(1), filled(0), []

    def work(**arguments):
        threads.append(threading.get_ident())
        scale(**arguments)

    with blocked_stream():
        x.add_(1)
        C.npu.launch_python("scale", work, {"target": y, "source": x, "factor": 3}, {"target"})
        y.add_(1)
        assert not threads
    assert y.unique().tolist() == [7] and threads != [threading.get_ident()]


def test_a_python_launch_can_be_captured_and_rebound():
    x, other, y = filled(1), filled(5), filled(0)
    arguments = {"target": y, "source": x, "factor": 3}
    graph, total = captured(lambda: C.npu.launch_python("scale", scale, arguments, {"target"}) or y.mean())
    totals = []
    for change in [None, ("factor", 4), ("source", other)]:
        if change:
            graph._graph.rebind(0, *change)
        graph.replay()
        totals.append(total.clone())
    assert_close(torch.stack(totals).tolist(), [3.0, 4.0, 20.0])


def test_an_exception_in_a_python_launch_is_the_streams_failure():
    C.npu.launch_python("divide", lambda: 1 / 0, {}, set())
    with pytest.raises(C.npu.DeviceFailure, match="divide failed on the device: ZeroDivisionError"):
        torch.npu.synchronize()

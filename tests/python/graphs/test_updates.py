import sys
import threading

import pytest
import torch

import torch_npu
from graphs import update_cases
from graphs.update_cases import marked, weak
from support import ANYPU, blocked_stream, captured, run, run_on
from torch_npu import npu


@pytest.mark.parametrize("case", update_cases.CASES, ids=lambda case: case.__name__)
def test_case(case):
    case()


@pytest.mark.parametrize(
    ("options", "variables"),
    [(["--sanitize"], {}), (["--shuffle", "3"], {}), ([], {"ASCEND_LAUNCH_BLOCKING": "1"})],
    ids=["sanitizer", "shuffling", "blocking"],
)
def test_the_cases_on_the_default_chip(options, variables):
    run(ANYPU, "run", "--fail-on", "refused", *options, sys.executable, update_cases.__file__, **variables)


def test_the_sanitizer_reports_what_the_record_does_not_order():
    code = """
        import pytest, torch
        source, event = torch.zeros(64, device="npu"), torch.npu.ExternalEvent()
        writer, recorder = torch.npu.Stream(), torch.npu.Stream()
        torch.npu.synchronize()
        event.wait()
        result = source + 1
        with torch.npu.stream(writer):
            source.fill_(2)
        with pytest.raises(RuntimeError, match="(?s)fill_.*add|add.*fill_"):
            event.record(recorder)
        torch.npu.synchronize()
    """
    run_on(code, "--sanitize")


def test_the_sanitizer_goes_on_after_a_wait_that_orders_nothing():
    code = """
        import pytest, torch
        x, graph, side = torch.zeros(64, device="npu"), torch.npu.NPUGraph(), torch.npu.Stream()
        torch.npu.ExternalEvent().wait()
        with pytest.raises(RuntimeError, match="no record"):
            torch.npu.current_stream().synchronize()
        with torch.npu.graph(graph):
            inner = torch.npu.ExternalEvent()
            inner.record(), inner.wait()
            y = x + 1
        with torch.npu.stream(side):
            x.fill_(1)
        with pytest.raises(RuntimeError, match="Stream race"):
            graph.replay()
    """
    run_on(code, "--sanitize", HCCL_EVENT_TIMEOUT="0.1")


@pytest.mark.parametrize("is_updated", [True, False])
def test_the_tensors_of_an_earlier_update_may_be_gone(is_updated):
    x, side = torch.zeros(4, device="npu"), npu.Stream()
    graph, mark = captured(lambda: marked(lambda: x.add_(x)))
    large = torch.ones(2**23, device="npu")
    npu.synchronize()
    update_cases.update(side, mark, lambda: x.add_(large[:4]))
    graph.replay()
    large, one = None, torch.ones(4, device="npu")
    npu.empty_cache()
    graph.replay()
    if is_updated:
        update_cases.update(side, mark, lambda: x.add_(one))
        assert x.tolist() == [2] * 4
    else:
        mark[1].record(side)
        with pytest.raises(RuntimeError, match="has been freed"):
            npu.synchronize()


def test_calls_out_of_order_raise_with_the_numbers_of_a_card():
    x, side = torch.zeros(4, device="npu"), npu.Stream()
    with pytest.raises(RuntimeError, match="not being captured, error code is 107029"):
        npu.graph_task_group_begin(side)
    with pytest.raises(RuntimeError, match="107033"):
        npu.graph_task_update_end(side)

    def body():
        with pytest.raises(RuntimeError, match="107033"):
            npu.graph_task_group_end(npu.current_stream())
        return marked(lambda: x.add_(1))

    graph, (handle, event) = captured(body)
    assert isinstance(handle, torch_npu._C._NPUTaskGroupHandle)
    with pytest.raises(RuntimeError, match="auto_dispatch_capture"):
        graph.update([{}])
    with pytest.raises(RuntimeError, match="multiple wait operations"):
        event.wait()
    with npu.stream(side):
        npu.graph_task_update_begin(side, handle)
        with pytest.raises(RuntimeError, match="107033"):
            npu.graph_task_update_begin(npu.default_stream(), handle)
        x.mul_(2).add_(7)
        with pytest.raises(RuntimeError, match=r"1 launches and its update has 2 \(.*mul.*add.*507000"):
            npu.graph_task_update_end(side)
    event.record()
    graph.replay()
    assert x.tolist() == [1] * 4
    graph.reset()
    with pytest.raises(RuntimeError, match="reset or freed"):
        npu.graph_task_update_begin(side, handle)


def test_a_graph_that_would_wait_for_its_own_later_record_is_refused():
    event = npu.ExternalEvent()
    with pytest.raises(RuntimeError, match="Record it first"):
        captured(lambda: (event.wait(), event.record()))


def test_a_weak_tensor_has_the_memory_and_does_not_keep_it():
    before = npu.memory_allocated()
    whole = torch.arange(24.0, device="npu").view(4, 6)
    part, alias = whole[1:, ::2], weak(whole[1:, ::2])
    assert (alias.data_ptr(), alias.shape, alias.stride()) == (part.data_ptr(), part.shape, part.stride())
    alias.neg_()
    assert whole[1].tolist() == [-6, 7, -8, 9, -10, 11]
    del whole, part
    assert npu.memory_allocated() == before
    with pytest.raises(RuntimeError, match="Expected an npu tensor"):
        weak(torch.ones(1))


def test_a_host_function_runs_in_stream_order_and_at_each_replay():
    calls = []

    def note(data):
        calls.append((data, threading.current_thread() is threading.main_thread()))

    npu._subscribe_report(npu.current_stream())
    with blocked_stream():
        npu._launch_host_func(npu.current_stream(), note, "eager")
        assert not calls
    graph, _ = captured(lambda: npu._launch_host_func(npu.current_stream(), note, "captured"))
    graph.replay(), graph.replay(), npu.synchronize()
    assert calls == [("eager", False), ("captured", False), ("captured", False)]

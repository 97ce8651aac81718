"""Streams that are not from the pools, events' clocks, and memory that is not the device's."""

import ctypes
import time

import pytest
import torch

import torch_npu
from support import blocked_stream, captured, run_on

npu = torch.npu


def test_an_external_stream_runs_beside_the_others():
    runtime, handle = npu.npurt(), ctypes.c_void_p()
    assert runtime.npuStreamCreate(ctypes.addressof(handle)) == 0
    stream = npu.ExternalStream(handle.value)
    assert stream.npu_stream == handle.value and stream == npu.ExternalStream(handle.value, "npu:0")
    with blocked_stream(), npu.stream(stream):
        assert npu.current_stream() == stream and (torch.ones(9000, device="npu") + 1).sum().item() == 18000
    assert runtime.npuStreamDestroy(handle.value) == 0 != runtime.npuStreamDestroy(handle.value)
    assert runtime.npuStreamCreate(0) != 0


def test_a_handle_must_be_of_a_stream_of_the_device():
    side = npu.Stream(1)
    assert npu.ExternalStream(side.npu_stream, 1) == side
    for handle in (side.npu_stream, 64):
        with pytest.raises(RuntimeError, match="not the handle of a stream of npu:0"):
            npu.ExternalStream(handle)
    with pytest.raises(RuntimeError, match="neither a priority"):
        npu.ExternalStream(side.npu_stream, 1, priority=-1)


def test_a_card_refuses_most_uses_of_an_external_stream():
    code = """
        import ctypes, pytest, torch
        npu, handle = torch.npu, ctypes.c_void_p()
        npu.npurt().npuStreamCreate(ctypes.addressof(handle))
        stream, x = npu.ExternalStream(handle.value), torch.ones(2, device="npu")
        event = npu.current_stream().record_event()
        with npu.stream(stream):
            uses = [stream.query, npu.current_stream().synchronize, event.record, event.wait]
            uses += [lambda: x.record_stream(stream), npu.NPUGraph().capture_begin, lambda: stream.npu_stream]
            uses += [npu.ExternalStream(npu.default_stream().npu_stream).synchronize]
            for use in uses:
                with pytest.raises(RuntimeError, match="(?s)external stream.*ERR00007"):
                    use()
            y = torch.ones(2, device="npu") * 3
        npu.synchronize()
        assert y.tolist() == [3, 3]
    """
    run_on(code, "--sanitize", PER_STREAM_QUEUE="1")


def test_host_memory_is_registered_once():
    runtime, x = npu.npurt(), torch.ones(4)
    assert runtime.npuHostRegister(x.data_ptr(), x.nbytes, 0) == 0 != runtime.npuHostRegister(0, 4, 0)
    assert runtime.npuHostUnregister(x.data_ptr()) == 0 != runtime.npuHostUnregister(x.data_ptr())


def test_sync_launch_streams_come_from_four_and_stay_asynchronous():
    streams = [npu.SyncLaunchStream() for _ in range(8)]
    assert streams[:4] == streams[4:] and len(set(streams)) == 4
    assert not set(streams) & {npu.Stream(priority=-(each % 2)) for each in range(64)}
    first, second = streams[:2]
    first.set_data_preprocess_stream(True)
    with npu.stream(first), blocked_stream():
        x = torch.ones(9000, device="npu")
        second.wait_event(first.record_event())
        second.wait_stream(stream=first)
        assert not first.query() and not second.query()
    second.synchronize()
    assert first.query() and x.sum().item() == 9000


def test_an_event_tells_when_it_was_reached():
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.recorded_time()
    before = time.monotonic() * 1e6
    start.record()
    npu._sleep(2_000_000)
    end.record()
    first, last = start.recorded_time(), end.recorded_time()
    assert before - 1 <= first <= last - 1999 and first == start.recorded_time()
    assert last - first == pytest.approx(1000 * start.elapsed_time(end), abs=1.5)


@pytest.mark.host_only("a GPU's kernels cannot use it")
def test_swapped_memory_takes_nothing_from_the_device():
    before = npu.memory_allocated(1)
    x = torch_npu.empty_with_swapped_memory([300, 300], dtype=torch.bfloat16, device="npu:1")
    assert (x.device, x.dtype, npu.memory_allocated(1)) == (torch.device("npu:1"), torch.bfloat16, before)
    assert x.fill_(2).mul_(3).cpu().unique().tolist() == [6]
    assert torch_npu.empty_with_swapped_memory([0, 3]).shape == (0, 3)
    for size, device in (([-1], None), ([2], "cpu")):
        with pytest.raises(RuntimeError, match=r"negative|belongs to an npu"):
            torch.ops.npu.empty_with_swapped_memory(size, device=device)


@pytest.mark.host_only("a GPU's kernels cannot use it")
def test_swapped_memory_outlives_queued_work():
    x = torch_npu.empty_with_swapped_memory([9000]).fill_(2)
    (x + 1).sum().item()
    graph, _ = captured(x.neg)
    with blocked_stream():
        y = x + 1
        del x
    assert y.sum().item() == 27000
    # A card would fault. This must not crash the process.
    graph.replay()


def test_formats_as_operators():
    x = torch.randn(3, 5, device="npu", requires_grad=True)
    npu.config.allow_internal_format = True
    try:
        tiled = torch.ops.npu.npu_format_cast(x, 29)
        others = [
            torch.ops.npu._npu_format_cast(x, 29),
            torch.ops.npu._npu_format_cast.aclnn(x, 29, 6),
            torch.ops.npu._npu_format_cast.input_dtype(x, 29, 6, 6),
            torch.ops.npu.npu_format_cast.Tensor(x, tiled),
        ]
        others += [
            torch.ops.npu.empty_with_format([3, 5], acl_format=29),
            torch.ops.npu.unsafe_empty_with_format([3, 5], acl_format=29),
        ]
        others += [torch.ops.npu.npu_format_cast_.acl_format(torch.ones(3, 5, device="npu"), 29)]
        assert {torch.ops.npu.get_npu_format(each) for each in [tiled, *others]} == {29}
        assert torch.ops.npu.get_storage_size(tiled) == 256 and torch.equal(tiled, x)
        assert (
            torch.equal(torch.ops.npu.npu_format_cast_(others[-1], x.detach()), x)
            and torch.ops.npu.get_npu_format(others[-1]) == 29
        )
    finally:
        npu.config.allow_internal_format = False
    (tiled * 2).sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_memory_is_copied_and_shared_by_operators():
    source, target = torch.arange(6.0, device="npu").view(2, 3), torch.zeros(3, 2, device="npu")
    assert torch.ops.npu.copy_memory_(target, source.T).flatten().tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="src must"):
        torch_npu.copy_memory_(target, source.half())
    with pytest.raises(RuntimeError, match="does not hold 6"):
        torch_npu.copy_memory_(target, source[1])
    part = torch.zeros(2, device="npu")
    torch.ops.npu.npu_change_data_ptr(part, source, 3)
    assert part.tolist() == [3, 4]

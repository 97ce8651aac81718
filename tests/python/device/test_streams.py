import threading

import pytest
import torch

from support import blocked_stream, run_on


def test_a_stream_runs_while_another_is_blocked():
    side = torch.npu.Stream()
    with blocked_stream(), torch.npu.stream(side):
        assert torch.npu.current_stream() == side == torch.accelerator.current_stream()
        assert torch.ones(9000, device="npu").sum().item() == 9000
        assert not torch.npu.default_stream().query()
    assert torch.npu.current_stream() == torch.npu.default_stream()


@pytest.mark.parametrize("module", [torch, torch.npu])
@pytest.mark.parametrize("ordered", [True, False])
def test_only_an_event_orders_two_streams(module, ordered):
    x = torch.zeros(9000, device="npu")
    torch.npu.synchronize()
    side, event = module.Stream(), module.Event()
    with blocked_stream():
        x.fill_(1)
        event.record()
        with side:
            if ordered:
                side.wait_event(event)
            seen = x.sum()
        assert not event.query()
        if not ordered:
            side.synchronize()
    side.synchronize()
    assert seen.item() == (9000 if ordered else 0)


def test_events_time_the_work_between_them():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True, blocking=True)
    assert repr(start) == "<torch_npu.npu.Event uninitialized>"
    start.record()
    torch.npu._sleep(30_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 30


def test_a_stream_context_restores_the_device_and_its_stream():
    other = torch.npu.Stream(device="npu:2", priority=-1)
    assert (other.priority, other.device.index) == (-1, 2)
    with torch.npu.stream(other):
        assert torch.ones(1, device="npu").device.index == 2
    assert torch.npu.current_device() == 0
    assert torch.npu.current_stream(2) == torch.npu.default_stream(2)


def test_the_current_device_and_stream_belong_to_the_thread():
    seen = []
    with torch.npu.stream(torch.npu.Stream(3)):
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))
        thread.start()
        thread.join()
    assert seen == [torch.npu.default_stream(0)]


def test_a_wait_lets_other_python_threads_run():
    from anypu._native import C

    hold = C.npu.Hold(1000)
    threading.Timer(0.05, hold.release).start()
    torch.npu.current_stream().synchronize()
    assert torch.npu.current_stream().query()


def test_backward_runs_on_the_stream_of_its_forward():
    side, seen = torch.npu.Stream(), []
    with torch.npu.stream(side):
        x = torch.ones(9000, device="npu", requires_grad=True)
        hidden = x * 2
        hidden.register_hook(lambda _: seen.append(torch.npu.current_stream()))
        loss = hidden.square().sum()
    loss.backward()
    assert seen == [side]
    assert x.grad.sum().item() == 8 * 9000


def test_threads_share_streams():
    streams = [torch.npu.Stream() for _ in range(2)]
    totals = [torch.zeros(size, device="npu") for size in (4, 20000)]
    torch.npu.synchronize()

    def work():
        for step in range(300):
            with torch.npu.stream(streams[step % 2]):
                totals[step % 2].add_(torch.ones_like(totals[step % 2]))

    threads = [threading.Thread(target=work) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    torch.npu.synchronize()
    assert [total.unique().tolist() for total in totals] == [[1200], [1200]]


def test_bad_devices_raise_the_vendors_errors():
    with pytest.raises(AssertionError, match="ERR00003"):
        torch.npu.get_device_name(4)
    with pytest.raises(ValueError, match="Expected a npu device"):
        torch.npu.set_device("cpu")
    with pytest.raises(RuntimeError, match="no device npu:9"):
        torch.npu.set_device(9)
    torch.npu.set_device(-1)
    assert torch.npu.current_device() == 0


def test_visible_devices_count_until_the_start():
    code = """
        import os, torch
        assert torch.npu.device_count() == 2
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "3,1"
        assert not torch.npu.is_available() and not torch.accelerator.is_available()
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0,5,31"
        torch.manual_seed(1)
        assert not torch.npu.is_initialized() and torch.npu.memory_stats() == {}
        assert torch.ones(2, device="npu:2").sum().item() == 2
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
        assert torch.npu.device_count() == 3
    """
    run_on(code, "--devices", "32", ASCEND_RT_VISIBLE_DEVICES="1,3")

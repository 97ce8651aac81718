"""Forks, signals and exits."""

import pytest

from support import run_on


def test_forked_workers_load_data_and_may_not_use_the_device():
    code = """
        import multiprocessing, pytest, torch
        kept = [torch.ones(9000, device="npu")]
        torch.npu._sleep(200_000_000)
        loader = torch.utils.data.DataLoader(torch.arange(64.0), 8, num_workers=2, pin_memory=True)
        assert all(batch.is_pinned() for batch in loader)
        assert sum(batch.npu(non_blocking=True).sum() for batch in loader).item() == 2016

        def child():
            for use in (kept[0].sum, kept[0].cpu, torch.npu.synchronize, lambda: torch.ones(1, device="npu")):
                with pytest.raises(RuntimeError, match="'spawn'"):
                    use()
            kept.clear()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0 and kept[0].sum().item() == 9000
    """
    run_on(code)


def test_ctrl_c_interrupts_every_wait():
    code = """
        import os, pytest, signal, threading, torch
        from anypu._native import C
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = torch.ones(9000, device="npu", requires_grad=True)
        waits_in_backward = x.sum()
        waits_in_backward.register_hook(lambda grad: grad.cpu().npu())

        def fill_the_queue():
            while True:
                x * 2

        waits = [torch.npu.synchronize, torch.npu.current_stream().synchronize, fill_the_queue]
        waits += [x.cpu, x.nonzero]
        waits += [lambda: x[0].item(), lambda: torch.npu.current_stream().record_event().synchronize()]
        waits += [torch.npu.empty_cache, lambda: torch.ones(3).npu(), waits_in_backward.backward]
        for wait in waits:
            hold = C.npu.Hold(1000)
            done = threading.Event()

            def press_until_done():
                while not done.wait(1):
                    os.kill(os.getpid(), signal.SIGINT)

            presser = threading.Thread(target=press_until_done)
            with pytest.raises(KeyboardInterrupt):
                presser.start()
                try:
                    wait()
                finally:
                    done.set()
            done.set()
            presser.join()
            hold.release()
            assert x.sum().item() == 9000
    """
    run_on(code)


def test_exiting_with_work_queued_is_clean_100_times():
    # Children of a parent that has not started the device may use it, which saves importing PyTorch.
    code = """
        import gc, os, sys, torch
        gc.freeze()
        for round in range(100):
            if (child := os.fork()) == 0:
                x = torch.ones(200, 200, device="npu", requires_grad=True)
                for stream in (torch.npu.Stream(), torch.npu.default_stream()):
                    with torch.npu.stream(stream):
                        for _ in range(round % 10 + 2):
                            y = (x @ x).to("cpu", non_blocking=True)
                if round % 2 == 0:
                    x.detach().requires_grad_().sum().backward()
                if round % 3 == 0:
                    sys.excepthook = lambda *_: None
                    raise KeyError
                sys.exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (round % 3 == 0), round
    """
    assert run_on(code).stderr == ""


def test_an_uncaught_exception_does_not_wait_for_queued_work():
    result = run_on("import torch; torch.npu._sleep(10**12); raise KeyError('mine')", status=1)
    assert result.stderr.endswith("KeyError: 'mine'\n")


@pytest.mark.host_only("on a GPU, a bad index ends the process's use of it")
def test_an_error_that_nobody_saw_fails_the_process():
    code = "import torch; x = torch.ones(3, device='npu'); x[x.long() * 9]"
    assert "without seeing this error: aten::index.Tensor failed" in run_on(code, status=1).stderr

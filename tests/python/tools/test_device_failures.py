"""No handler of anypu's swallows a failure of queued work."""

import pytest
import torch

import anypu
import torch_npu
from anypu._native import C
from support import run_on

pytestmark = pytest.mark.host_only("on a GPU, a bad index ends the process's use of it")


def queue_a_failure(device="npu"):
    return torch.ones(3, device=device)[torch.full((1,), 7, device=device)]


def raises_the_failure():
    return pytest.raises(C.npu.DeviceFailure, match="out of bounds")


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_npugraphs_raises_an_earlier_failure_and_still_captures(device, caplog):
    torch.compiler.reset()
    triple, x = torch.compile(lambda x: x * 3, backend="npugraphs"), torch.ones(3, device=device)
    queue_a_failure(device)
    with raises_the_failure():
        triple(x)
    assert triple(x).tolist() == [3] * 3 and "skipping" not in caplog.text


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.parametrize("profiler", [torch.profiler, torch_npu.profiler], ids=["pytorch", "vendor"])
def test_a_profile_raises_the_failure_and_stops(profiler, steps, device):
    schedule = profiler.schedule(wait=0, warmup=1, active=1, repeat=1) if steps else None
    with raises_the_failure(), profiler.profile(schedule=schedule) as profile:
        profile.step()
        queue_a_failure(device)
        profile.step()
    assert not torch.autograd._profiler_enabled()


def test_a_portable_collective_does_not_blame_its_argument():
    with raises_the_failure():
        anypu.dist.all_reduce([queue_a_failure()[0]])


def test_threads_and_exit_handlers_leave_the_process_failed(tmp_path):
    # Children of a parent that has not started the device may use it, which saves importing PyTorch.
    code = """
        import os, sys, torch, torch_npu

        def save(index):
            x = torch.ones(3, device="npu")[torch.full((1,), index, device="npu")]
            torch_npu.utils.save_async(x, f"{index}.pt").exception()

        def train(index):
            model = torch.nn.Linear(2, 2).npu()
            torch.npu._sleep(500_000_000)
            torch.ones(3, device="npu")[torch.full((1,), index, device="npu")]
            model(torch.ones(2, device="npu")).sum().backward()

        for program in (save, train):
            for index in (0, 7):
                if (child := os.fork()) == 0:
                    sys.exit(program(index))
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    """
    assert run_on(code, cwd=tmp_path, NPU_ASD_ENABLE="1").stdout.split() == ["0", "1", "0", "1"]
    assert [path.name for path in tmp_path.iterdir()] == ["0.pt"]


def test_a_bad_index_in_a_large_compiled_kernel_is_an_error_and_not_an_abort():
    def program(table, rows):
        return table[rows].sum(), table.index_add(0, rows, table[rows])

    compiled, table = torch.compile(program), torch.randint(9, (64, 64)).float()
    rows = torch.randint(64, (20000,))
    with torch._inductor.config.patch({"cpp.threads": 2}):
        torch.testing.assert_close(
            compiled(table.npu(), rows.npu()), program(table, rows), check_device=False
        )
        with raises_the_failure():
            compiled(table.npu(), rows.npu() + 1)
            torch.npu.synchronize()

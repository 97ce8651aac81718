"""`--on cuda` from a process on the CPU, which brings the stand-in for a GPU where it needs one."""

import re
import sys

import pytest
import torch

from support import ANYPU, ROOT, run, run_on, run_plain

pytestmark = pytest.mark.host_only("these choose their own executor")


@pytest.fixture(scope="module")
def stand_in():
    if torch.version.cuda:
        pytest.skip("the stand-in needs a CPU build of PyTorch")
    run("cmake", "--build", ROOT / "build/dev", "--target", "gpu_stand_in")
    return {"LD_PRELOAD": str(ROOT / "build/dev/tests/gpu_stand_in/libgpu_stand_in.so")}


def test_it_says_what_is_missing():
    missing = "needs a GPU" if torch.version.cuda else "needs a CUDA build of PyTorch"
    result = run(ANYPU, "run", "--on", " CUDA", "true", status=2, CUDA_VISIBLE_DEVICES="")
    assert re.fullmatch(f"anypu: --on cuda {missing}.*\n", result.stderr)
    code = f"""
        import anypu, pytest, torch
        with pytest.raises(RuntimeError, match="{missing}"):
            anypu.npu.enable(on="cuda")
        with pytest.raises(ValueError, match="on must be cpu or cuda"):
            anypu.npu.enable(on="tpu")
        anypu.npu.enable()
        assert torch.ones(2, device="npu").sum().item() == 2
    """
    run_plain(code, CUDA_VISIBLE_DEVICES="")


def test_hidden_gpus_are_told_from_a_cpu_build(stand_in):
    result = run(ANYPU, "env", "--on", "cuda", status=2, CUDA_VISIBLE_DEVICES="", **stand_in)
    assert re.search("needs a GPU.*CUDA_VISIBLE_DEVICES is ''", result.stderr)


def test_the_cpu_stays_the_default_beside_a_gpu(stand_in):
    code = """
        import ctypes, torch
        x = torch.full((1,), 3.0, device="npu")
        torch.npu.synchronize()
        print(ctypes.c_float.from_address(x.data_ptr()).value)
    """
    assert run_on(code, **stand_in).stdout == "3.0\n"


def test_more_devices_than_gpus_after_a_backward_on_the_cpu(stand_in):
    code = """
        import anypu, torch
        torch.ones(1, requires_grad=True).sum().backward()
        anypu.npu.enable(devices=3)
        torch.ones(1, device="npu:2", requires_grad=True).sum().backward()
    """
    run_plain(code, **stand_in)


@pytest.mark.parametrize(
    "suites",
    [
        "gpu device/test_streams.py device/test_memory.py device/test_random.py device/test_operators.py",
        "checks/test_sanitizer.py tools/test_graphs.py fused/test_experts.py distributed/test_hccl.py",
    ],
    ids=["device", "checks and collectives"],
)
def test_suites_pass_on_the_stand_in(stand_in, suites):
    paths = [ROOT / "tests/python" / name for name in suites.split()]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths]
    output = run(*command, cwd=ROOT, ANYPU_ON="cuda", OMP_NUM_THREADS="1", **stand_in).stdout
    assert int(re.search(r"(\d+) passed", output)[1]) > 30

"""Queued work depends on nothing that the program can change after the call."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from support import busy, since


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_default_dtype_that_is_set_after_the_call():
    counts = torch.arange(1, 9000, device="npu")
    for _ in range(4):
        expected = (counts / 7).cpu()
    with busy():
        result = counts / 7
        with default_dtype(torch.bfloat16):
            result = result.cpu()
    assert_close(result, expected, rtol=0, atol=0)


def test_a_default_dtype_that_is_restored_after_the_call():
    with busy(), default_dtype(torch.bfloat16):
        result, expected = (torch.arange(1, 9001, device=device) / 7 for device in ("npu", "cpu"))
    assert_close(result.cpu(), expected)


def test_a_replay_keeps_the_default_dtypes_of_its_capture():
    counts, graph = torch.arange(1, 9000, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        wide = counts / 7
        with default_dtype(torch.bfloat16):
            narrow = counts / 7
    with default_dtype(torch.float16):
        for _ in range(4):
            graph.replay()
        assert torch.get_default_dtype() == torch.float16
    assert_close(wide.cpu(), counts.cpu() / 7)
    assert_close(narrow.cpu(), counts.cpu().bfloat16() / 7)


def test_determinism_that_is_asked_for_after_the_call():
    x, places = torch.zeros(9000, device="npu"), torch.arange(9000, device="npu")
    try:
        with busy():
            x.put_(places, torch.ones(9000, device="npu"))
            torch.use_deterministic_algorithms(True)
        assert x.sum().item() == 9000
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        pytest.param(
            lambda: torch.backends.mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision="bf16"),
            marks=since("2.9", "fp32_precision"),
        ),
        lambda: torch.backends.nnpack.flags(enabled=False),
    ],
    ids=["oneDNN", "precision", "NNPACK"],
)
def test_a_choice_of_kernels_waits_for_queued_work(change):
    with busy():
        queued = torch.npu.current_stream().record_event()
        with change():
            assert queued.query()


def test_setting_a_flag_to_its_own_value_does_not_wait():
    with busy(seconds=60):
        queued = torch.npu.current_stream().record_event()
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
        torch.backends.mkldnn.enabled = True
        assert not queued.query()


def test_the_device_keeps_denormals_whatever_the_host_does():
    tensors = [torch.full((count,), 1e-30, device="npu") for count in (4, 9000)]
    expected = (torch.tensor(1e-30) * 1e-10).view(torch.int32).item()
    torch.set_flush_denormal(True)
    try:
        bits = [(x * 1e-10).view(torch.int32)[0].item() for x in tensors * 2]
        assert (torch.tensor(1e-30) * 1e-10).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert bits == [expected] * 4


def flip_each_way(x: torch.Tensor):
    dims, results = [0], []
    for dim in range(2):
        dims[0] = dim
        results.append(torch.flip(x, dims))
    return results


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_list_that_torchscript_changes_after_the_call():
    x, scripted = torch.randn(100, 100), torch.jit.script(flip_each_way)
    there = x.npu()
    with torch.inference_mode(), busy():
        results = scripted(there)
    assert_close([result.cpu() for result in results], flip_each_way(x))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.complex64, torch.uint8])
def test_byteswap_is_ordered_on_the_stream(dtype):
    x, expected = torch.zeros(9000, dtype=dtype, device="npu"), torch.ones(9000, dtype=dtype)
    expected.untyped_storage().byteswap(dtype)
    with busy():
        x.add_(1).untyped_storage().byteswap(dtype)
    assert torch.equal(x.cpu().view(torch.uint8), expected.view(torch.uint8))


def test_a_custom_operator_may_keep_its_input():
    kept = []
    with torch.library._scoped_library("keeping", "DEF") as library:
        library.define("first_seen(Tensor x) -> Tensor")
        library.impl("first_seen", lambda x: kept.append(x) or kept[0].clone(), "CPU")
        torch.ops.keeping.first_seen(torch.ones(100, device="npu"))
        assert torch.ops.keeping.first_seen(torch.zeros(100, device="npu"))[0].item() == 1

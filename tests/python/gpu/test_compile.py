"""torch.compile on the GPU executor. The stand-in cannot run Triton's kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from anypu._native import C
from support import ON_REAL_GPU, blocked_stream, run_on
from tools.test_compile import block, with_gradients

pytestmark = pytest.mark.gpu_only


@pytest.fixture(autouse=True)
def _compiled_anew():
    torch.compiler.reset()


def test_without_triton_it_runs_and_says_that_it_does_not_fuse():
    code = """
        import sys
        sys.modules["triton"] = None
        import torch
        x = torch.randn(50, device="npu", requires_grad=True)
        torch.compile(lambda x: (x.sin() * 2).sum())(x).backward()
        torch.testing.assert_close(x.grad, 2 * x.detach().cos())
    """
    assert "does not fuse" in run_on(code).stderr


def test_a_gpus_kernel_refuses_host_memory():
    kernel = C.npu.CompiledKernel.for_gpu("kernel", b"\x7fELF\0\xff", 32, 0, [False] * 3 + [True, False])
    with pytest.raises(RuntimeError, match="compiled for a GPU"):
        kernel(1, 1, 1, torch.ones(3, device="npu"), torch.ones(3))


ATTENTION = [
    (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 64, False),
    (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 20, False),
    (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 64, True),
    (SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 64, False),
]


@pytest.mark.parametrize(("kernel", "dtype", "width", "masked"), ATTENTION)
def test_attention_keeps_its_fused_kernels(kernel, dtype, width, masked):
    def attend(packed):
        query, key, value = (packed * 0.5).permute(2, 0, 3, 1, 4)
        mask = (packed[:, :, 0, 0, :1] > packed[:, None, :, 0, 0, 0] - 1)[:, None] if masked else None
        return F.scaled_dot_product_attention(query, key, value, mask).sin()

    backend = "inductor" if ON_REAL_GPU else "aot_eager"
    compiled = torch.compile(attend, backend=backend, dynamic=True, fullgraph=True)
    for length in (37, 70):
        packed = torch.randn(2, length, 3, 4, width, dtype=dtype, device="npu", requires_grad=True)
        with sdpa_kernel(kernel):
            outputs = compiled(packed), attend(packed)
        results = [(output, *torch.autograd.grad(output.sum(), packed)) for output in outputs]
        tolerance = 1e-4 if dtype == torch.float32 else 0.03
        assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.real_gpu
def test_forward_and_backward_are_fused_and_queued():
    from torch._inductor.utils import run_and_get_code

    compiled = torch.compile(block, dynamic=True, fullgraph=True)
    first, sources = run_and_get_code(with_gradients, compiled, 5)
    assert_close(first, with_gradients(block, 5))
    assert len(sources) == 2 and all("@triton.jit" in source for source in sources)
    with torch.compiler.set_stance("fail_on_recompile"), blocked_stream():
        late = with_gradients(compiled, 77)
    assert_close(late, with_gradients(block, 77), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
@pytest.mark.real_gpu
def test_kernels_of_each_kind_give_the_cpus_results(mode):
    def work(x, rows, scale):
        picked = x[rows] * scale
        totals = torch.zeros_like(x).index_add_(0, rows, picked)
        scanned = x.flatten().abs().cumsum(0)
        return (
            totals.T + 1,
            x.var(),
            x.argmax(1),
            x[:, :32].sort().values,
            scanned,
            x[1:] @ x.T,
            x[:0] + 1,
        )

    inputs = torch.randn(301, 301), torch.randint(301, (999,)), torch.tensor(0.3)
    actual = torch.compile(work, mode=mode)(inputs[0].npu(), inputs[1].npu(), inputs[2])
    assert_close([tensor.cpu() for tensor in actual], list(work(*inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.real_gpu
def test_dropout_repeats_from_a_seed_and_is_replayed_by_a_graph():
    drop, x = torch.compile(lambda x: F.dropout(x + 1, 0.25)), torch.zeros(40000, device="npu")
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    assert 0.23 < (first == 0).float().mean() < 0.27 and not torch.equal(first, second)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        replayed = drop(x)
    torch.manual_seed(1)
    graph.replay()
    assert torch.equal(replayed, first)


@pytest.mark.real_gpu
def test_the_sanitizer_sees_a_kernels_writes():
    code = """
        import torch
        x = torch.ones(99, device="npu")
        torch.npu.synchronize()
        with torch.npu.stream(torch.npu.Stream()):
            y = torch.compile(lambda x: x.sin() + 1)(x)
        y.sum()
    """
    assert "triton_poi_fused" in run_on(code, "--sanitize", status=None).stderr

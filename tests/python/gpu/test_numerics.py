"""The GPU's HiFloat8 kernel and product check, against the CPU's."""

import pytest
import torch

from anypu import check_matmul, hifloat8
from support import blocked_stream, run_plain

pytestmark = pytest.mark.gpu_only
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def every_kind_of_value(dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype != torch.float32:
        return halves.short().view(dtype)
    lows = [0, 1, 0x3FFF, 0xFFFF, *torch.randint(2**16, (8, 2**16), dtype=torch.int32)]
    return torch.cat([halves << 16 | low for low in lows]).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ["ties_away", "hybrid"])
@pytest.mark.parametrize("saturate", [False, True])
def test_encoding_gives_the_cpus_bytes(dtype, rounding, saturate):
    values = every_kind_of_value(dtype)
    on_device = values.npu()
    for view in (lambda x: x, lambda x: x[1:-2], lambda x: x.view(256, -1).T[::3], lambda x: x[:0]):
        with blocked_stream():
            codes = hifloat8.encode(view(on_device), rounding, saturate)
        assert torch.equal(codes.cpu(), hifloat8.encode(view(values), rounding, saturate))


@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_gives_the_cpus_bits(dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(41)
    for part in (slice(None), slice(3, -2), slice(None, None, 3)):
        actual, expected = hifloat8.decode(codes.npu()[part], dtype), hifloat8.decode(codes[part], dtype)
        assert torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("wrong", [0.0, 50.0, float("nan")])
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((2, 1), (3,))])
def test_a_product_gets_the_cpus_verdict(wrong, batches):
    a, b = torch.randn(*batches[0], 17, 9), torch.randn(*batches[1], 9, 23)
    c = a @ b
    c.view(-1)[-30] += wrong
    actual, expected = check_matmul(a.npu(), b.npu(), c.npu()), check_matmul(a, b, c)
    assert actual.ok == (wrong == 0)
    assert torch.equal(actual.rows, expected.rows) and torch.equal(actual.columns, expected.columns)


def test_checking_a_product_waits_once():
    a = torch.randn(3, 40, 40, device="npu")
    c = a @ a
    torch.npu.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            assert check_matmul(a, a, c).ok
    finally:
        torch.npu.set_sync_debug_mode(0)
    assert len(waits) == 1


@pytest.mark.real_gpu
def test_cuda_tensors_in_a_process_without_the_device():
    code = """
        import anypu, torch
        x = torch.randn(301, 301)
        with torch.cuda.stream(torch.cuda.Stream()):
            codes = anypu.hifloat8.encode(x.cuda())
            assert torch.equal(codes.cpu(), anypu.hifloat8.encode(x))
            assert torch.equal(anypu.hifloat8.encode(anypu.hifloat8.decode(codes, torch.float16)), codes)
        x = x.cuda().requires_grad_()
        (x @ x).sum().backward()
        assert anypu.check_matmul(x, x, x @ x).ok and not anypu.check_matmul(x, x, x @ x + 9).ok
    """
    run_plain(code)

import math

import pytest
import torch

import torch_npu
from fused.checking import assert_near


@pytest.mark.parametrize(("amsgrad", "maximize"), [(False, False), (True, True)])
def test_adam_w_follows_pytorch(amsgrad, maximize):
    expected = torch.randn(50).double()
    optimizer = torch.optim.AdamW([expected], 0.1, (0.8, 0.6), 1e-3, 0.3, amsgrad, maximize=maximize)
    var = expected.float().npu()
    m, v, peak = (torch.zeros_like(var) for _ in range(3))
    for step in range(4):
        expected.grad = torch.randn(50).double()
        optimizer.step()
        rates = (0.8**step, 0.6**step, 0.1, 0.3, 0.8, 0.6, 1e-3)
        version = var._version
        results = torch_npu.npu_apply_adam_w(
            *rates, expected.grad.float().npu(), peak if amsgrad else None, amsgrad, maximize, out=(var, m, v)
        )
        assert results[0] is var and var._version > version
        peak = peak.maximum(v)
    assert_near(var, expected)


@pytest.mark.parametrize("nesterov", [False, True])
def test_adam(nesterov):
    state = torch.rand(4, 20)
    var, m, v, grad = state.double()
    m, v = 0.8 * m + 0.2 * grad, 0.6 * v + 0.4 * grad**2
    direction = 0.8 * m + 0.2 * grad if nesterov else m
    var = var - 0.1 * math.sqrt(1 - 0.36) / (1 - 0.64) * direction / (v.sqrt() + 1e-3)
    *out, given = state.npu()
    arguments = (0.64, 0.36, 0.1, 0.8, 0.6, 1e-3, given, False, nesterov)
    torch_npu.npu_apply_adam(*arguments, out=out)
    assert_near(torch.stack(out), torch.stack([var, m, v]))
    with pytest.raises(RuntimeError, match=r"needs out=\(var, m, v\)"):
        torch_npu.npu_apply_adam(*arguments)


def test_sign_bits():
    example = torch.tensor([1.0, -1, 0, -2, 3, 3, -1, 1, -5, 2], device="npu")
    assert torch_npu.npu_sign_bits_pack(example, 1).tolist() == [[181, 2]]
    x = torch.randn(96, dtype=torch.float16, device="npu")
    packed = torch_npu.npu_sign_bits_pack(x, 3)
    assert packed.shape == (3, 4)
    assert torch_npu.npu_sign_bits_unpack(packed.flatten(), 2, torch.float16).equal(x.sign().view(2, 48))


def grid_of(dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()].tolist()


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(
    ("code", "grid"),
    [
        (torch_npu.float8_e4m3fn, grid_of(torch.float8_e4m3fn)),
        (torch_npu.float8_e5m2, grid_of(torch.float8_e5m2)),
        (torch_npu.float4_e2m1fn_x2, [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        (torch_npu.float4_e1m2fn_x2, [step / 4 for step in range(8)]),
    ],
)
def test_mx_quant_picks_the_nearest_code(axis, code, grid):
    x = (torch.randn(4, 70) * torch.tensor([[1e-3], [0], [1], [1e20]])).bfloat16()
    y, scale = torch_npu.npu_dynamic_mx_quant(x.movedim(-1, axis).npu(), axis=axis, dst_type=code)
    codes = y.cpu().view(torch.uint8)
    if len(grid) == 8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    sign = 8 if len(grid) == 8 else 128
    scale = scale.cpu().movedim(axis % 2, 1).flatten(1)
    for row, row_codes, row_scales in zip(x, codes.movedim(axis, -1), scale.tolist(), strict=True):
        assert row_scales[3:] == [0]
        for block, block_codes, byte in zip(row.split(32), row_codes.split(32), row_scales, strict=False):
            peak = block.abs().max().item()
            assert byte == (
                127 + math.floor(math.log2(peak)) - math.floor(math.log2(grid[-1])) if peak else 0
            )
            for value, actual in zip(block.tolist(), block_codes.tolist(), strict=True):
                size = abs(value) / 2.0 ** (byte - 127)
                nearest = min((abs(point - size), index % 2, index) for index, point in enumerate(grid))[2]
                assert actual == nearest + sign * (math.copysign(1, value) < 0)

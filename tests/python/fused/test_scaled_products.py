"""PyTorch's own operators on narrow floats, where a 950 has more than the CPU."""

import pytest
import torch

from distributed.ranks import Ranks
from fused.checking import assert_near, on_npu
from fused.narrow import by_experts, e4m3, e5m2, e8m0, microscaled, over_blocks, scales

SIZES = [2, 0, 3]
BY_ROWS = [1]


def grouped(version, x, weights, x_scale, weight_scale, offsets, **options):
    if version == 1:
        return torch._scaled_grouped_mm(*on_npu([x, weights, x_scale, weight_scale, offsets]), **options)
    given = on_npu([x, weights, [x_scale], BY_ROWS, [], [weight_scale], BY_ROWS, [], offsets])
    return torch._scaled_grouped_mm_v2(*given, **options)


@pytest.fixture(params=[1, 2])
def version(request):
    if not hasattr(torch, "_scaled_grouped_mm" + "_v2" * (request.param - 1)):
        pytest.skip("this PyTorch lacks the operator")
    return request.param


def test_groups_with_scales_for_rows_and_columns(version):
    x, weights, by_row, by_column = (
        torch.randn(5, 32).to(e4m3),
        torch.randn(3, 32, 16).to(e5m2),
        scales(5) * 64,
        scales(3, 16) * 64,
    )
    found = grouped(version, x, weights, by_row, by_column, torch.tensor(SIZES).cumsum(0).int())
    assert found.dtype == torch.bfloat16
    assert_near(found, by_experts(x.double() * by_row[:, None], weights.double() * by_column[:, None], SIZES))


@pytest.mark.parametrize("sizes", [SIZES, [5]])
def test_groups_with_exponents(version, sizes):
    (x, x_scale, left), (weights, scale, right) = microscaled(5, 128), microscaled(len(sizes), 16, 128)
    given = x, weights.mT, x_scale.view(e8m0), scale.view(e8m0).transpose(1, 2).squeeze(0)
    found = grouped(version, *given, torch.tensor(sizes).cumsum(0).int(), out_dtype=torch.float32)
    assert_near(found, by_experts(left, right.mT, sizes))


def test_only_rows_are_grouped(version):
    x, weights, ends = (
        torch.ones(2, 16, 16).to(e4m3),
        torch.ones(2, 16, 16).to(e4m3),
        torch.tensor([8, 16]).int(),
    )
    for given, message in [
        ((x[0], weights[0], scales(32), scales(32), ends), "K_SPLIT"),
        ((x, weights, scales(2, 16), scales(2, 16), None), "only a matrix for mat_a"),
        ((x[0], weights, scales(16), scales(2, 16), None), "offsets required"),
        ((x[0], weights, scales(15), scales(2, 16), ends), "does not fit"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            grouped(version, *given)


def multiply_with_each_form_of_scales():
    def check(x, weight, x_scale, weight_scale, wanted, bias=None, dtype=torch.float32):
        x, weight, x_scale, weight_scale, bias = on_npu([x, weight, x_scale, weight_scale, bias])
        assert_near(torch._scaled_mm(x, weight, x_scale, weight_scale, bias, None, dtype), wanted)
        if hasattr(torch, "_scaled_mm_v2"):
            assert_near(
                torch._scaled_mm_v2(x, weight, [x_scale], [0], [], [weight_scale], [0], [], bias, dtype),
                wanted,
            )

    (x, x_scale, left), (weight, scale, right) = microscaled(4, 256), microscaled(6, 256)
    check(x, weight.T, x_scale.view(e8m0), scale.view(e8m0).transpose(0, 1), left @ right.T)
    sums, by_row, by_column, bias = (
        x.double() @ weight.double().T,
        scales(4, 1) * 64,
        scales(1, 6) * 64,
        torch.randn(6).half(),
    )
    check(x, weight.T, torch.tensor(2.0), torch.tensor([[0.25]]), sums / 2 + bias, bias, torch.float16)
    check(x, weight.T, by_row, by_column, sums * by_row * by_column)
    check(x, weight.T, by_row.flatten(), by_column.flatten(), sums * by_row * by_column)
    tiles, blocks = scales(4, 2) * 64, scales(1, 2) * 64
    left, right = (
        x.double() * over_blocks(tiles, 1, 128, x),
        weight.double() * over_blocks(blocks, 128, 128, weight),
    )
    check(x, weight.T, tiles, blocks.T, left @ right.T)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        check(x, weight, by_row, by_column, None)


def pad_float4():
    stored = torch.arange(1, 5).byte().view(2, 2).npu().view(torch.float4_e2m1fn_x2)
    padded = torch.constant_pad_nd(stored, (2, 4, 1, 0))
    assert padded.dtype == stored.dtype
    assert padded.view(torch.uint8).tolist() == [[0] * 5, [0, 1, 2, 0, 0], [0, 3, 4, 0, 0]]
    with pytest.raises(RuntimeError, match="even numbers"):
        torch.constant_pad_nd(stored, (1, 1))


def test_on_a_950():
    with Ranks(1, {"chip": "950", "fail_on": "refused"}) as ranks:
        ranks.run(multiply_with_each_form_of_scales)
        if hasattr(torch, "float4_e2m1fn_x2"):
            ranks.run(pad_float4)

"""Quantization that is fused with another step, or done by groups."""

import pytest
import torch
import torch.nn.functional as F

import anypu.hifloat8
import torch_npu
from fused.checking import assert_near, on_npu
from fused.narrow import (
    assert_dynamic,
    assert_hifloat8,
    assert_microscaled,
    assert_rounded,
    block_peaks,
    call,
    e2m1,
    e4m3,
    integers,
    over_blocks,
    pack_int4,
    packed_scales,
    scales,
    swiglu,
    values_of,
)

SIZES = torch.tensor([3, 0, 7])
GROUP_OF_ROW = torch.arange(3).repeat_interleave(SIZES)


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [(torch.int8, -128, 127), (torch.quint4x2, -8, 7), (e4m3, -448, 448)]
)
@pytest.mark.parametrize(("mode", "dims"), [("pertoken", -1), ("perchannel", -2), ("pertensor", (0, 1, 2))])
def test_asymmetric_scales_use_the_whole_range(dtype, least, most, mode, dims):
    x = (torch.randn(2, 5, 16) + 1).half()
    stored, scale, offset = call("npu_dynamic_quant_asymmetric", x, dst_type=dtype, quant_mode=mode)
    low, high = x.double().amin(dims, keepdim=True), x.double().amax(dims, keepdim=True)
    step = (high - low) / (most - least)
    assert_near(scale.flatten() / step.flatten().float(), torch.ones(step.numel()))
    assert_near(offset.flatten(), (least - low / step).flatten())
    assert_rounded(stored, least + (x - low) / step)


def test_a_constant_row_comes_back_from_asymmetric_quantization():
    stored, scale, offset = call("npu_dynamic_quant_asymmetric", torch.full((1, 8), 3.0).half())
    assert_near((stored - offset) * scale, torch.full((1, 8), 3.0))


def test_given_scales_for_each_group():
    x, scale, offset = torch.randn(10, 16), torch.randn(3, 16) * 30, torch.tensor([2.5])
    for dtype in torch.int8, torch.quint4x2:
        stored = call("npu_group_quant", x, scale, SIZES.cumsum(0), offset=offset, dst_dtype=dtype)
        assert_rounded(stored, x.double() * scale[GROUP_OF_ROW] + offset)
    stored, peaks = call("npu_quant_max", x, scale[:, 0], dst_dtype=e4m3, group_list=SIZES.cumsum(0))
    assert_rounded(stored, x.double() * scale[GROUP_OF_ROW, :1])
    assert peaks.tolist() == [x[:3].abs().max(), 0, x[3:].abs().max()]


@pytest.mark.parametrize(("mode", "rounding"), [("round", "ties_away"), ("hybrid", "hybrid")])
def test_both_roundings_of_hifloat8(mode, rounding):
    x = torch.randn(200) * 100
    stored, _ = call("npu_quant_max", x, torch.tensor([2.0]), round_mode=mode, dst_dtype=torch_npu.hifloat8)
    assert stored.equal(anypu.hifloat8.encode(x * 2, rounding=rounding))
    with pytest.raises(RuntimeError, match="round_mode must be 'rint' for float8_e5m2"):
        call("npu_quant_max", x, torch.ones(1), round_mode=mode)


def test_blocks_start_anew_in_each_group():
    x, ends = torch.randn(2, 300, 70).half(), [130, 130, 300]
    options = {"dst_type": e4m3, "row_block_size": 128, "col_block_size": 64}
    stored, scale = call("npu_grouped_dynamic_block_quant", x, torch.tensor(ends).int(), **options)
    assert scale.shape == (2, 5, 2) and not scale[:, 2].any()
    for rows, own in (slice(130), slice(2)), (slice(130, 300), slice(3, 5)):
        wanted = block_peaks(x[:, rows], 128, 64) / 448
        torch.testing.assert_close(scale[:, own], wanted.float())
        assert_rounded(
            stored[:, rows, ::9], (x[:, rows] / over_blocks(wanted, 128, 64, x[:, rows]))[..., ::9]
        )


def test_rotations():
    x, rotations = torch.randn(6, 96).half(), torch.randn(3, 32, 32).half()
    assert_dynamic(
        *call("npu_rotate_quant", x, rotations[0]),
        x.double() @ torch.block_diag(*[rotations[0].double()] * 3),
    )
    turned = x.double() @ torch.block_diag(*rotations.double())
    limits = over_blocks(block_peaks(turned, 1, 32) / 4, 1, 32, turned)
    for alpha, exact in (0.25, turned.clamp(-limits, limits)), (1.5, turned):
        results = call(
            "npu_rotate_quant", x, rotations, alpha=torch.tensor([alpha]).bfloat16(), dst_dtype=e2m1
        )
        assert_microscaled(*results, exact)


def test_swiglu_returns_what_it_multiplied_by():
    x, smoothing, offsets = torch.randn(12, 32), torch.randn(3, 16) * 20, torch.randn(3, 16)
    exact = swiglu(x[:10, 16:], x[:10, :16]) * smoothing[GROUP_OF_ROW]
    stored, scale = call(
        "npu_swiglu_quant", x, smooth_scales=smoothing, group_index=SIZES.cumsum(0).int(), quant_mode=1
    )
    assert_dynamic(stored[:10], 1 / scale[:10], exact)
    assert not stored[10:].any()
    options = {"group_index": SIZES.int(), "group_list_type": 1, "dst_type": torch.quint4x2}
    stored, _ = call("npu_swiglu_quant", x, smooth_scales=smoothing, offsets=offsets, **options)
    assert stored.dtype == torch.int8
    assert_rounded(stored[:10].view(torch.int32), exact + offsets[GROUP_OF_ROW])


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(form):
    x, scale, offset = torch.randn(2, 5, 16).half(), torch.rand(16) * 50, torch.randn(16)
    exact = F.gelu(x.double(), approximate=form) * scale
    assert_dynamic(*call("npu_gelu_quant", x, input_scale=scale, approximate=form), exact)
    stored, nothing = call(
        "npu_gelu_quant", x, input_scale=scale, input_offset=offset, approximate=form, quant_mode="static"
    )
    assert nothing is None
    assert_rounded(stored, exact + offset)


def test_swiglu_to_hifloat8_by_groups_and_its_gradient():
    x, weight, grad, given = torch.randn(12, 32), torch.randn(12, 1), torch.randn(12, 16), scales(3) * 500
    wide, wide_weight = x.double().requires_grad_(), weight.double().requires_grad_()
    gated = swiglu(wide[:, :16], wide[:, 16:], limit=1.0)
    y = (gated * wide_weight)[:10]
    options = {"weight": weight, "group_index": SIZES, "clamp_limit": 1.0}
    stored, scale, origin = call("npu_swiglu_group_quant", x, quant_mode=3, output_origin=True, **options)
    assert_near(origin, F.pad(y, (0, 0, 0, 2)))
    assert_near(scale[::2] * 15, torch.stack([y[:3].abs().max(), y[3:].abs().max()]))
    assert_hifloat8(stored[:10], y / scale[GROUP_OF_ROW, None])
    assert_hifloat8(
        call("npu_swiglu_group_quant", x, quant_mode=2, scale=given, **options)[0][:10],
        y * given[GROUP_OF_ROW, None],
    )
    found = call("npu_swiglu_group_quant_backward", grad, x, y_origin=gated.detach().float(), **options)
    for actual, wanted in zip(
        found, torch.autograd.grad(y, [wide, wide_weight], grad[:10].double()), strict=True
    ):
        assert_near(actual, wanted)


def test_a_requantized_gate_rounds_float4_in_each_direction():
    x = torch.randn(4, 32).half() * 2
    exact, grid = swiglu(*x.chunk(2, 1)).clamp(-6, 6), values_of(torch.arange(16).byte() * 17).unique()
    down, up = grid[torch.searchsorted(grid, exact, right=True) - 1], grid[torch.searchsorted(grid, exact)]
    for mode, wanted in (2, down), (3, up), (4, down.where(exact > 0, up)):
        stored, _ = call("npu_dequant_swiglu_quant", x, activate_left=True, dst_type=e2m1, round_mode=mode)
        assert values_of(stored).equal(wanted)
    stored, _ = call(
        "npu_dequant_swiglu_quant", x, activate_left=True, dst_type=torch_npu.hifloat8, round_mode=1
    )
    assert_hifloat8(stored, swiglu(*x.chunk(2, 1)))


def test_a_requantized_gate_along_another_dimension():
    x, by_column, by_row, smoothing = integers(2, 4, 3, 8).int() * 100, scales(8), scales(24), scales(8)
    options = {"weight_scale": by_column, "activation_scale": by_row, "quant_scale": smoothing}
    left, right = (x.double() * by_column * by_row.view(2, 4, 3, 1)).chunk(2, 1)
    found = call("npu_dequant_swiglu_quant", x, activate_dim=1, quant_mode=1, **options)
    assert_dynamic(*found, swiglu(right, left) * smoothing)


def test_norms_divide_by_their_scale():
    x, gamma, beta = torch.randn(2, 3, 16).half(), torch.randn(1, 16).half(), torch.randn(1, 16).half()
    scale, offset = scales(1, dtype=torch.float16), torch.tensor([3], dtype=torch.int8)
    y = F.rms_norm(x.double(), [16], gamma[0].double(), 0.25) + beta
    for dtype in torch.int8, torch.quint4x2, e4m3:
        assert_rounded(
            call("npu_rms_norm_quant", x, gamma, beta, scale, offset, 0.25, dst_dtype=dtype), y / scale + 3
        )
    out = torch.empty(x.shape, dtype=torch.int8, device="npu")
    torch.ops.atb._npu_quant_rms_norm(*on_npu([x, gamma, beta, scale, offset]), out, 0.25)
    assert_rounded(out.cpu(), y / scale + 3)
    factors = torch.rand(16) * 40
    stored, rstd = call(
        "npu_rms_norm_quant_v2", x.requires_grad_(), gamma, factors, beta=beta, epsilon=0.25, div_mode=False
    )
    assert_rounded(stored, y * factors)
    assert_near(rstd, (x.double().square().mean(-1, keepdim=True) + 0.25) ** -0.5)


def test_the_boosted_quantizer_rounds_before_its_offset():
    x, out = torch.tensor([[0.25, 0.75, 100]]).half().npu(), torch.empty(1, 3, dtype=torch.int8, device="npu")
    for zero_point, wanted in ([1, 1, 1], [1, 3, 127]), ([], [0, 2, 127]):
        torch.ops.atb._npu_quantize_per_tensor(x, torch.full_like(x[0], 0.5), out.new_tensor(zero_point), out)
        assert out.tolist() == [wanted]


@pytest.mark.parametrize("indices", [[3, 0], [[2, 1], [0, 3]]])
def test_a_quantized_update_of_a_cache(indices):
    cache, updates, scale, zeros = (
        integers(3, 2, 5, 16),
        torch.randn(2, 2, 2, 16).half(),
        scales(16),
        integers(16, bits=4).int(),
    )
    wanted = cache.double()
    for row, place in enumerate(indices):
        batch, start = place if isinstance(place, list) else (row, place)
        wanted[batch, :, start : start + 2] = updates[row].double() / scale + zeros
    given = on_npu([cache, torch.tensor(indices).int(), updates, scale, zeros])
    assert_rounded(torch_npu.npu_quant_scatter(*given).cpu(), wanted)
    assert given[0].cpu().equal(cache)
    assert_rounded(torch_npu.npu_quant_scatter_(*given).cpu(), wanted)
    with pytest.raises(RuntimeError, match="outside"):
        torch_npu.npu_quant_scatter_(given[0], given[1] + 1, *given[2:])
        torch.npu.synchronize()


@pytest.mark.parametrize(("bits", "form"), [(8, "gelu_erf"), (4, "gelu_tanh")])
def test_a_quantized_product_and_gelu(bits, form):
    x, weight, bias = integers(2, 4, 32, bits=bits), integers(32, 8, bits=bits), integers(8).int()
    x_scale, weight_scale = scales(4), scales(8) * 4 ** (8 - bits)
    factors = (x, weight) if bits == 8 else (pack_int4(x), pack_int4(weight))
    product = (x.double() @ weight.double() + bias) * weight_scale * x_scale[:, None]
    result = call("npu_quant_matmul_gelu", *factors, x_scale, weight_scale, bias=bias, approximate=form)
    assert result.dtype == torch.float16
    assert_near(result, F.gelu(product, approximate="none" if form == "gelu_erf" else "tanh"))


def test_a_sum_of_quantized_products():
    x, weight, x_scale, weight_scale = (
        integers(3, 4, 32),
        integers(3, 32, 8),
        scales(3, 4),
        scales(8, dtype=torch.bfloat16),
    )
    result = call("npu_quant_matmul_reduce_sum", x, weight, x1_scale=x_scale, x2_scale=weight_scale)
    assert_near(
        result,
        torch.einsum("bmk,bkn,bm,n->mn", *(part.double() for part in (x, weight, x_scale, weight_scale))),
    )


@pytest.mark.parametrize("step", ["", "16cast32", "add", "mul", "relu", "gelu_erf", "gelu_tanh"])
def test_a_product_and_one_more_step(step):
    x, weight, other = torch.randn(2, 4, 8).half(), torch.randn(8, 6).half(), torch.randn(2, 4, 6).half()
    bias = None if "gelu" in step else torch.randn(6).half()
    y = F.linear(x.double(), weight.double().T, None if bias is None else bias.double())
    steps = {
        "add": y + other,
        "mul": y * other,
        "relu": y.relu(),
        "gelu_erf": F.gelu(y),
        "gelu_tanh": F.gelu(y, approximate="tanh"),
    }
    result = call(
        "npu_fused_matmul",
        x,
        weight,
        bias=bias,
        x3=other if step in ("add", "mul") else None,
        fused_op_type=step,
    )
    assert result.dtype == (torch.float32 if step == "16cast32" else torch.float16)
    assert_near(result, steps.get(step, y))


ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "fastgelu": lambda x: x / (1 + (-1.702 * x).exp()),
}


def linear_by_experts(x, weights, biases):
    return torch.einsum("mk,mkn->mn", x.double(), weights.double()[GROUP_OF_ROW]) + biases[GROUP_OF_ROW]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_feed_forward_layer_of_experts(name):
    x, first, second, bias1, bias2 = (
        torch.randn(shape).half() for shape in ((2, 5, 8), (3, 8, 6), (3, 6, 8), (3, 6), (3, 8))
    )
    wanted = linear_by_experts(
        ACTIVATIONS[name](linear_by_experts(x.flatten(0, 1), first, bias1)), second, bias2
    )
    for tokens in {"expert_tokens": SIZES.tolist()}, {"expert_tokens_index": SIZES.cumsum(0).tolist()}:
        assert_near(
            call("npu_ffn", x, first, second, name, bias1=bias1, bias2=bias2, **tokens), wanted.view(x.shape)
        )
    with pytest.raises(RuntimeError, match="the experts have 9 tokens, but x has 10"):
        call("npu_ffn", x, first, second, name, expert_tokens=[3, 3, 3])


@pytest.mark.parametrize(("gate", "name"), [("swiglu", "silu"), ("geglu", "gelu"), ("reglu", "relu")])
def test_a_feed_forward_gate_activates_the_second_half(gate, name):
    x, first, second = torch.randn(5, 8).half(), torch.randn(8, 12).half(), torch.randn(6, 8).half()
    left, right = (x.double() @ first.double()).chunk(2, 1)
    assert_near(
        call("npu_ffn", x, first, second, gate, inner_precise=1),
        (left * ACTIVATIONS[name](right)) @ second.double(),
    )


def test_quantized_feed_forward_layers():
    x, first, second, tokens = integers(10, 8), integers(3, 8, 6), integers(3, 6, 8), SIZES.tolist()
    bias1, bias2, scale1, scale2 = integers(3, 6).int(), integers(3, 8).int(), scales(3, 6), scales(3, 8)
    scale, offset = torch.tensor([0.25, 1, 0.5]), torch.tensor([1.0, 2, -3])
    hidden = (linear_by_experts(x, first, bias1) * scale1[GROUP_OF_ROW]).relu()
    hidden = hidden.half() * scale[GROUP_OF_ROW, None].half() + offset[GROUP_OF_ROW, None].half()
    hidden = hidden.round().clamp(-128, 127)
    options = {"bias1": bias1, "bias2": bias2, "scale": scale, "offset": offset}
    options |= {"deq_scale1": packed_scales(scale1), "deq_scale2": packed_scales(scale2)}
    result = call("npu_ffn", x, first, second, "relu", expert_tokens=tokens, **options)
    assert_near(result, linear_by_experts(hidden, second, bias2) * scale2[GROUP_OF_ROW])

    x = torch.randn(10, 8).half()
    options = {
        "antiquant_scale1": scale1,
        "antiquant_scale2": scale2,
        "antiquant_offset1": bias1,
        "antiquant_offset2": bias2,
    }
    result = call(
        "npu_ffn", x, first[0], second[0], "relu", **{name: part[0].half() for name, part in options.items()}
    )
    hidden = (x.double() @ ((first[0] + bias1[0]) * scale1[0]).half().double()).relu().half()
    assert_near(result, hidden.double() @ ((second[0] + bias2[0]) * scale2[0]).half().double())

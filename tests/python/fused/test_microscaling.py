"""The forms of MX beyond one axis and one level, and their products."""

import pytest
import torch

import torch_npu
from fused.checking import assert_near, on_npu
from fused.narrow import (
    LARGEST,
    assert_microscaled,
    assert_rounded,
    block_peaks,
    call,
    e2m1,
    e4m3,
    e8m0,
    hifloats,
    microscaled,
    over_blocks,
    powers_for,
    restored,
    scales,
    swiglu,
    values_of,
)

ENDS = [70, 70, 103, 200]


def spread_out(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(dtype)


def assert_down_columns(stored, exponents, exact, ends=None, rounds_up=False):
    assert len(exponents) == (len(exact) // 64 + len(ends) if ends else -(-len(exact) // 64))
    unused = torch.ones(len(exponents), dtype=torch.bool)
    for group, (begin, end) in enumerate(zip([0, *(ends or [])], ends or [len(exact)], strict=False)):
        own = slice(begin // 64 + group, begin // 64 + group - (begin - end) // 64)
        unused[own] = False
        if begin < end:
            assert_microscaled(
                stored[begin:end].T, exponents[own].transpose(0, 1), exact[begin:end].T, rounds_up
            )
    assert not exponents[unused].any()


@pytest.mark.parametrize("top", [0, 6, 7, 9.5, 12])
def test_the_third_rule_keeps_each_peak_within_a_given_top(top):
    x = spread_out(40, 128)
    stored, exponents = call("npu_dynamic_mx_quant", x, scale_alg=2, dst_type_max=top)
    wanted = (block_peaks(x, 1, 32) / (top or 6)).log2().ceil() + 127
    assert exponents.flatten(1).equal(wanted.byte())
    assert_rounded(stored, x.double() / powers_for(128, exponents))


def test_a_lower_bound_raises_small_peaks_but_not_the_padding():
    x = torch.tensor([0, 2**-20, 896]).repeat_interleave(32).bfloat16()
    _, exponents = call("npu_dynamic_mx_quant", x, dst_type=e4m3, scale_alg=1, max_low_bound=448 / 16)
    assert exponents.tolist() == [[123, 123], [128, 0]]
    with pytest.raises(RuntimeError, match="positive with scale_alg=1"):
        call("npu_dynamic_mx_quant", x, max_low_bound=1.0)
    with pytest.raises(RuntimeError, match="from 6 to 12"):
        call("npu_dynamic_mx_quant", x, scale_alg=2, dst_type_max=5.0)


def test_kronecker_takes_a_top():
    x, one = spread_out(5, 8, 8), torch.eye(8).bfloat16()
    _, exponents = call("npu_kronecker_quant", x, one, one, None, e2m1, 7.0)
    wanted = (block_peaks(x.flatten(1), 1, 32) / 7).log2().ceil() + 127
    assert exponents.view(torch.uint8).flatten(1).equal(wanted.byte())


@pytest.mark.parametrize("dtype", [e4m3, e2m1])
def test_square_blocks(dtype):
    x = spread_out(2, 70, 96)
    stored, by_rows, by_columns = call("npu_dynamic_block_mx_quant", x, dst_type=dtype)
    wanted = block_peaks(x, 32, 32).log2().floor() - (LARGEST[dtype].bit_length() - 1)
    everywhere = over_blocks(wanted.exp2(), 32, 32, x)
    assert powers_for(96, by_rows).equal(everywhere)
    assert powers_for(70, by_columns.transpose(1, 2)).mT.equal(everywhere)
    assert_rounded(stored, x.double() / everywhere)


def test_both_axes_and_groups_of_rows():
    x = spread_out(200, 40)
    along, along_scales, down, down_scales = call("npu_dynamic_mx_quant_with_dual_axis", x, dst_type=e4m3)
    assert_microscaled(along, along_scales, x.double())
    assert_down_columns(down, down_scales, x.double())
    results = call("npu_grouped_dynamic_mx_quant", x, torch.tensor(ENDS).int(), dst_type=e4m3, scale_alg=1)
    assert_down_columns(*results, x.double(), ENDS, rounds_up=True)


@pytest.mark.parametrize("left", [True, False])
def test_swiglu_and_its_gradient_along_both_axes(left):
    x, grad = torch.randn(200, 64).half(), torch.randn(200, 32).half()
    wide = x.double().requires_grad_()
    y = swiglu(*wide.chunk(2, 1)[:: 1 if left else -1])
    options = {"group_index": torch.tensor(ENDS), "activate_left": left}
    for results, exact in (
        (call("npu_swiglu_mx_quant_with_dual_axis", x, **options), y.detach()),
        (
            call("_npu_swiglu_backward_mx_quant_with_dual_axis", x, grad, **options),
            torch.autograd.grad(y, wide, grad.double())[0],
        ),
    ):
        assert_microscaled(*results[:2], exact, rounds_up=True)
        assert_down_columns(*results[2:], exact, ENDS, rounds_up=True)


def test_two_levels_and_their_product():
    def quantized(x):
        stored, coarse, fine = call("npu_dynamic_dual_level_mx_quant", x)
        torch.testing.assert_close(coarse, (block_peaks(x, 1, 512) / 6).float())
        spread = over_blocks(coarse, 1, 512, x)
        assert_microscaled(stored, fine, (x / spread.float()).to(x.dtype).double())
        return stored, coarse, fine, restored(stored, fine) * spread

    x, weight, bias = quantized(spread_out(5, 600)), quantized(spread_out(7, 600)), torch.randn(7)
    product = call(
        "npu_dual_level_quant_matmul", x[0], weight[0], x[1], weight[1].T, x[2], weight[2], bias=bias
    )
    assert product.dtype == torch.bfloat16
    assert_near(product, x[3] @ weight[3].T + bias)


def test_a_product_is_added_to_a_gradient():
    (x, x_scale, x_means), (grad, grad_scale, grad_means) = microscaled(6, 100), microscaled(4, 100)
    total = torch.randn(6, 4)
    given = on_npu([total, x, grad.T, grad_scale.transpose(0, 1)])
    options = {
        "x1_scale": x_scale.npu(),
        "x1_scale_dtype": e8m0,
        "x2_scale_dtype": e8m0,
        "group_sizes": [1, 1, 32],
    }
    assert_near(torch_npu.npu_add_quant_matmul(*given, **options), total + x_means @ grad_means.T)
    assert given[0].cpu().equal(total)
    assert torch_npu.npu_add_quant_matmul_(*given, **options) is given[0]
    assert_near(given[0], total + x_means @ grad_means.T)


def test_the_gradients_of_the_experts_weights():
    ends, runs = torch.tensor(ENDS), list(zip([0, *ENDS], ENDS, strict=False))

    def quantized(width):
        stored, exponents = call("npu_grouped_dynamic_mx_quant", spread_out(200, width), ends.int())
        powers = [
            powers_for(end - begin, exponents[begin // 64 + i :].transpose(0, 1)).T
            for i, (begin, end) in enumerate(runs)
        ]
        return stored, exponents, values_of(stored) * torch.cat(powers)

    (x, x_scale, x_means), (grad, grad_scale, grad_means), total = (
        quantized(6),
        quantized(4),
        torch.randn(4, 6, 4),
    )
    wanted = torch.stack([x_means[begin:end].T @ grad_means[begin:end] for begin, end in runs])
    x_scale = x_scale.transpose(0, 1)
    assert_near(
        call("npu_add_quant_gmm", total, x.T, grad, grad_scale, ends, x1_scale=x_scale), total + wanted
    )
    grouping = {"group_list": ends, "split_item": 2, "group_type": 2, "output_dtype": torch.float32}
    assert_near(
        call("npu_grouped_matmul", [x.T], [grad], scale=[grad_scale], per_token_scale=[x_scale], **grouping)[
            0
        ],
        wanted,
    )

    (x, x_means), (grad, grad_means), x_scale, grad_scale = (
        hifloats(200, 6),
        hifloats(200, 4),
        scales(4),
        scales(4, 4),
    )
    wanted = torch.stack([x_means[begin:end].T @ grad_means[begin:end] for begin, end in runs])
    given = on_npu([total, x.T, grad, grad_scale, ends.diff(prepend=torch.tensor([0]))])
    dtypes = {"x1_dtype": torch_npu.hifloat8, "x2_dtype": torch_npu.hifloat8}
    torch_npu.npu_add_quant_gmm_(*given, x1_scale=x_scale.npu(), group_list_type=1, **dtypes)
    assert_near(given[0], total + wanted * x_scale[:, None, None] * grad_scale[:, None])


def test_a_weight_of_float4_keeps_its_values_in_tiles():
    (x, x_scale, x_means), (weight, weight_scale, weight_means) = (
        microscaled(4, 128),
        microscaled(32, 128, dtype=e2m1),
    )
    given = weight.npu().T, weight_scale.npu().transpose(0, 1)
    tiled, exponents, offset, bias = torch_npu.npu_weight_quant_preprocess(
        *given, e4m3, e2m1, e8m0, x_scale_dtype=e8m0
    )
    assert offset is bias is None and torch_npu.get_npu_format(tiled) == torch_npu.Format.FRACTAL_NZ_C0_16
    options = {"pertoken_scale": x_scale.npu(), "x2_dtype": e2m1, "output_dtype": torch.float32}
    assert_near(torch_npu.npu_quant_matmul(x.npu(), tiled, exponents, **options), x_means @ weight_means.T)


@pytest.mark.parametrize(("options", "padded"), [({"customize_dtype": e4m3}, 48), ({}, 64)])
@pytest.mark.parametrize("owner", [torch_npu, torch.ops.npu], ids=["function", "operator"])
def test_a_tile_of_float4_is_half_as_many_bytes_wide(options, padded, owner):
    weight = torch.randint(256, (16, 40)).byte()
    torch.npu.config.allow_internal_format = True
    try:
        tiled = owner.npu_format_cast(weight.npu(), 29, input_dtype=e2m1, **options)
    finally:
        torch.npu.config.allow_internal_format = False
    assert tiled.cpu().equal(weight)
    assert tiled.untyped_storage().nbytes() == 16 * padded

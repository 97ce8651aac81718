"""Products of quantized factors, alone and by groups."""

import itertools

import pytest
import torch
from torch.nn.functional import pad

import torch_npu
from fused.calls import bf16, f16, f32, i32
from fused.checking import assert_near, on_npu
from fused.narrow import (
    FLOAT4,
    assert_dynamic,
    assert_microscaled,
    assert_rounded,
    by_experts,
    call,
    e2m1,
    e4m3,
    e8m0,
    in_tiles,
    integers,
    microscaled,
    pack_int4,
    packed_scales,
    scales,
    swiglu,
)

SIZES = [2, 0, 3]
ENDS = torch.tensor(SIZES).cumsum(0)
EXPERTS = [0, 0, 2, 2, 2]
EXPONENTS = {"scale_dtype": torch_npu.float8_e8m0fnu, "pertoken_scale_dtype": torch_npu.float8_e8m0fnu}


def quant_matmul(x, weight, scale, dtype, **options):
    result = call("npu_quant_matmul", x, weight, scale, output_dtype=dtype, **options)
    assert result.dtype == (dtype or torch.int8)
    return result


def grouped(x, weight, dtype, **options):
    lists = {name: [value] if torch.is_tensor(value) else value for name, value in options.items()}
    grouping = {"group_list": ENDS, "split_item": 2, "group_type": 0, "output_dtype": dtype}
    (result,) = call(
        "npu_grouped_matmul", [x], weight if isinstance(weight, list) else [weight], **lists | grouping
    )
    assert result.dtype == (dtype or x.dtype)
    return result


def test_sums_of_integers_are_exact_beyond_float32():
    x, weight = integers(2, 1, 3, 5001), integers(3, 4, 5001).mT
    x[0, 0, 0], weight[0, :, 0] = 127, -127
    bias = torch.arange(4).int()
    found = quant_matmul(x, weight, scales(4), i32, bias=bias)
    assert found.equal((x.long() @ weight.long() + bias).int())


@pytest.mark.parametrize("seed", range(12))
def test_scales_and_biases_of_int8(seed):
    torch.manual_seed(seed)
    rows, inner, columns = (torch.randint(1, top, ()).item() for top in (6, 700, 9))
    dtype, batch = (f16, bf16)[seed % 2], ((), (2,))[seed // 6]
    x, weight, by_row = integers(*batch, rows, inner), integers(inner, columns), scales(rows)
    scale = scales(columns if seed % 3 else 1, dtype=bf16 if dtype == bf16 else f32)
    sums, whole, fraction = x.double() @ weight.double(), integers(columns).int() * 99, torch.randn(columns)
    found = quant_matmul(x, weight, scale, dtype, pertoken_scale=by_row, bias=whole)
    assert_near(found, (sums + whole) * scale * by_row[:, None])
    found = quant_matmul(x, weight, scale, dtype, pertoken_scale=by_row, bias=fraction)
    assert_near(found, sums * scale * by_row[:, None] + fraction)
    assert_near(quant_matmul(x, weight, packed_scales(scale), f16, bias=whole), (sums + whole) * scale)


def test_a_result_of_int8_takes_the_scale_as_it_is_packed():
    x, weight, scale, offset = integers(9, 16), integers(16, 8), scales(8) / 4, torch.randn(8) * 20
    exact = x.double() @ weight.double() * scale + offset.round()
    # The last 13 bits of a scale are dropped.
    assert_rounded(quant_matmul(x, weight, scale * (1 + 2**-11), None, offset=offset), exact)
    assert_rounded(quant_matmul(x, weight, call("npu_trans_quant_param", scale, offset), None), exact)


def test_int4():
    x, weight, scale, by_row = integers(3, 768, bits=4), integers(768, 16, bits=4), scales(16), scales(3) * 50
    for stored in (pack_int4(weight), pack_int4(weight.T).T):
        found = quant_matmul(pack_int4(x), stored, scale, f16, pertoken_scale=by_row)
        assert_near(found, x.double() @ weight.double() * scale * by_row[:, None])

    scale, offset = scales(3, 16), torch.randn(3, 16).half()
    by_value = scale.double().repeat_interleave(256, 0)
    options = {"pertoken_scale": by_row[:, None], "group_sizes": [0, 0, 256]}
    found = quant_matmul(pack_int4(x), pack_int4(weight), scale, f16, offset=offset, **options)
    assert_near(
        found,
        x.double() @ ((weight - offset.double().repeat_interleave(256, 0)) * by_value) * by_row[:, None],
    )

    x, assist = integers(3, 768), 8 * (weight * by_value).sum(0).float()
    found = quant_matmul(x, pack_int4(weight), packed_scales(scale), f16, offset=assist, **options)
    assert_near(found, x.double() @ (weight * by_value) * by_row[:, None])


@pytest.mark.parametrize(("left", "right"), [(e4m3, e4m3), (e2m1, e2m1), (e4m3, e2m1)])
def test_microscaled_factors(left, right):
    x, x_exponents, x_exact = microscaled(5, 600, dtype=left)
    weight, exponents, exact = microscaled(3, 6, 600, dtype=right)
    named = [dtype if dtype == e2m1 else None for dtype in (left, right)]
    bias = torch.randn(6)
    options = {
        "pertoken_scale": x_exponents,
        "x1_dtype": named[0],
        "x2_dtype": named[1],
        "bias": bias,
    } | EXPONENTS
    found = quant_matmul(x, weight[0].T, exponents[0].transpose(0, 1), f32, group_sizes=[1, 1, 32], **options)
    assert_near(found, x_exact @ exact[0].T + bias)

    weight, exponents, options = (
        weight.mT,
        exponents.transpose(1, 2),
        {"x_dtype": named[0], "weight_dtype": named[1]},
    )
    given = {"scale" if left == right else "antiquant_scale": exponents, "per_token_scale": x_exponents}
    exact = by_experts(x_exact, exact.mT, SIZES)
    assert_near(grouped(x, weight, f32, **given, **options), exact)
    options |= {"quant_mode": 2, "dequant_mode": 2, "quant_dtype": e4m3}
    found = call("npu_grouped_matmul_swiglu_quant_v2", x, [weight], [exponents], x_exponents, ENDS, **options)
    assert found[1].dtype == e8m0
    assert_microscaled(*found, swiglu(*exact.chunk(2, 1)))


def test_float8_in_blocks_of_128():
    x, weight = torch.randn(5, 600).to(e4m3), torch.randn(3, 600, 192).to(e4m3)
    x_scale, scale = scales(5, 5) * 90, scales(3, 5, 2) * 90
    x_exact = x.double() * x_scale.repeat_interleave(128, 1)[:, :600]
    exact = weight.double() * scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :600, :192]
    found = quant_matmul(x, weight[0], scale[0], f32, pertoken_scale=x_scale, group_sizes=[1, 128, 128])
    assert_near(found, x_exact @ exact[0])
    assert_near(
        grouped(x, weight, f32, scale=scale, per_token_scale=x_scale), by_experts(x_exact, exact, SIZES)
    )


@pytest.mark.parametrize("group", [0, 96])
@pytest.mark.parametrize(
    "store", [torch.clone, pack_int4, lambda w: pack_int4(w.mT).mT], ids=["int8", "int4", "turned"]
)
def test_quantized_weights_alone(group, store):
    x, weight, bias = torch.randn(5, 576).half(), integers(3, 576, 16, bits=4), torch.randn(3, 16).half()
    shape = (3, 6, 16) if group else (3, 16)
    scale, offset = scales(*shape, dtype=f16), torch.randn(shape).half()
    scale_of, offset_of = (
        t.double().view(3, -1, 16).repeat_interleave(group or 576, 1) for t in (scale, offset)
    )
    exact = (weight + offset_of) * scale_of
    factors, options = (
        (x, store(weight[0]), scale[0], offset[0]),
        {"bias": bias[0], "antiquant_group_size": group},
    )
    product = x.double() @ exact[0] + bias[0]
    assert_near(call("npu_weight_quant_batchmatmul", *factors, **options), product)
    gain, shift = scales(16) * 2048, torch.arange(16.0)
    assert_rounded(
        call("npu_weight_quant_batchmatmul", *factors, gain, shift, **options), product * gain + shift
    )
    found = grouped(x, store(weight), None, antiquant_scale=scale, antiquant_offset=offset, bias=bias)
    assert_near(found, by_experts(x, exact, SIZES) + bias[EXPERTS])


def test_weights_of_float4_in_float32():
    x, weight = torch.randn(5, 64).half(), FLOAT4[torch.randint(16, (3, 64, 8))]
    exponents = torch.randint(124, 128, (3, 2, 8)).byte()
    exact = weight * (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1)
    stored = call("npu_convert_weight_to_int4pack", weight.float())
    assert_near(grouped(x, stored, f16, antiquant_scale=exponents), by_experts(x, exact, SIZES))
    found = call("npu_weight_quant_batchmatmul", x, stored[0], exponents[0], antiquant_group_size=32)
    assert_near(found, x.double() @ exact[0])


def test_groups_of_int8():
    x, weight, bias = integers(6, 40), integers(3, 40, 8), integers(3, 8).int() * 50
    scale, by_row = scales(3, 8), scales(6)
    sums = by_experts(x, weight, SIZES) + pad(bias[EXPERTS], (0, 0, 0, 1))
    scaled = sums * pad(scale[EXPERTS], (0, 0, 0, 1))
    assert grouped(x, weight, i32, bias=bias).equal(sums.int())
    assert_near(
        grouped(x, weight, f16, bias=bias, scale=scale, per_token_scale=by_row), scaled * by_row[:, None]
    )
    assert_near(grouped(x, list(weight), bf16, bias=list(bias), scale=list(scale.bfloat16())), scaled)
    assert_rounded(grouped(x, weight, None, bias=bias, scale=packed_scales(scale / 8)), scaled / 8)
    lists = {"bias": list(bias), "scale": list(scale), "output_dtype": f16, "group_type": -1}
    assert_near(
        torch.cat(call("npu_grouped_matmul", list(x[:5].split(SIZES)), list(weight), **lists)), scaled[:5]
    )


def test_groups_of_int8_by_int4():
    x, weight, scale, by_row = integers(5, 512), integers(3, 512, 16, bits=4), scales(3, 2, 16), scales(5) * 9
    exact = weight * scale.double().repeat_interleave(256, 1)
    stored, scale, assist = pack_int4(weight), packed_scales(scale), 8 * exact.sum(1).float()
    product = by_experts(x, exact, SIZES) * by_row[:, None]
    assert_near(grouped(x, stored, f16, scale=scale, bias=assist, per_token_scale=by_row[:, None]), product)
    options = {"weight_assist_matrix": [assist], "dequant_mode": 1}
    found = call("npu_grouped_matmul_swiglu_quant_v2", x, [stored], [scale], by_row, ENDS, **options)
    assert_dynamic(*found, swiglu(*product.chunk(2, 1)))


def test_gated_products():
    x, weight, scale, by_row, smooth = (
        integers(6, 32),
        integers(3, 32, 16),
        scales(3, 16),
        scales(6),
        scales(3, 8),
    )
    halves = (by_experts(x, weight * scale.double()[:, None], SIZES) * by_row[:, None]).chunk(2, 1)
    options = {"group_list_type": 1, "smooth_scale": smooth}
    found = call(
        "npu_grouped_matmul_swiglu_quant_v2", x, [weight], [scale], by_row, torch.tensor(SIZES), **options
    )
    assert_dynamic(*found, swiglu(*halves) * smooth[[*EXPERTS, 0]])
    name = "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"
    assert_dynamic(*call(name, x, weight, scale, by_row, ENDS)[:2], swiglu(*halves))
    found = call(name + "_tensor_list", x, list(weight), list(scale), by_row, ENDS, swiglu_limit=2.0)
    assert_dynamic(*found[:2], swiglu(*halves, 2.0))


def test_a_product_that_quantizes_its_input():
    weight, scale, smooth = integers(3, 8, 16), scales(3, 8), 2.0 ** integers(16, bits=2).half()
    codes, by_row = integers(5, 16).clamp_min(-127), 2.0 ** -torch.arange(3.0, 8.0)
    codes[:, 0] = 127
    exact = by_experts(codes * by_row[:, None], weight.mT * scale[:, None], SIZES)
    x = (codes * by_row[:, None] / smooth).half()
    for given in (None, by_row):
        found = call(
            "npu_quant_grouped_matmul_dequant", x, weight, scale, ENDS, smooth_scale=smooth, x_scale=given
        )
        assert_near(found, exact)


def test_transposed_batches():
    (x, x_exponents, x_exact), (weight, exponents, exact) = microscaled(5, 2, 128), microscaled(2, 3, 128)
    wanted, name = torch.einsum("mbk,bnk->mbn", x_exact, exact), "npu_transpose_quant_batchmatmul"
    x_scale, scale = x_exponents.view(e8m0), exponents.view(e8m0)
    assert_near(call(name, x, weight, f16, x1_scale=x_scale, x2_scale=scale, perm_x2=[0, 2, 1]), wanted)
    assert_near(call(name, x, weight.mT, f16, x1_scale=x_scale, x2_scale=scale.transpose(1, 2)), wanted)
    x_scale, scale = scales(5) * 90, scales(3) * 90
    wanted = torch.einsum("mbk,bnk,m,n->mbn", *(t.double() for t in (x, weight, x_scale, scale)))
    assert_near(call(name, x, weight.mT, bf16, x1_scale=x_scale, x2_scale=scale), wanted)


def test_a_weight_in_tiles_gives_the_same():
    x, weight, scale, by_row, ends = on_npu(
        (integers(5, 32), integers(3, 32, 32), scales(3, 32), scales(5), ENDS)
    )
    tiled = in_tiles(weight)
    assert torch_npu.get_npu_format(tiled) == 29
    grouping = {"group_list": ends, "split_item": 2, "group_type": 0, "output_dtype": f16}
    products = [
        lambda w: torch_npu.npu_quant_matmul(x, w, scale[0], output_dtype=bf16),
        lambda w: torch_npu.npu_weight_quant_batchmatmul(x.half(), w[0], scale[0].half()),
        lambda w: torch_npu.npu_grouped_matmul([x], [w], scale=[scale], **grouping)[0],
        lambda w: torch_npu.npu_grouped_matmul_swiglu_quant_v2(x, [w], [scale], by_row, ends)[0],
    ]
    for product in products:
        assert product(tiled).equal(product(weight))


@pytest.mark.parametrize(("sequences", "dtype"), list(itertools.product([False, True], [f16, bf16])))
def test_lora(sequences, dtype):
    x, down, up = (torch.randn(shape).to(dtype) for shape in ((6, 16), (2, 1, 4, 16), (2, 8, 4)))
    adapters, y = [1, 1, -1, 0, 0, -1], torch.randn(6, 12).to(dtype)
    listed = [torch.tensor([1, -1, 0]), torch.tensor([2, 1, 2])] if sequences else [torch.tensor(adapters)]
    shrink, expand = (
        getattr(torch.ops._C_ascend, "bs"[sequences] + "gmv_" + step) for step in ("shrink", "expand")
    )
    middle, result = torch.full((6, 4), 7.0).npu(), y.npu()
    shrink(*on_npu([x, down, *listed]), middle, 0.5)
    expand(middle, *on_npu([up, *listed]), result, 3, 8)
    wanted = y.double()
    for row, adapter in enumerate(adapters):
        narrow = 0.5 * down[adapter, 0].double() @ x[row].double() if adapter >= 0 else torch.full((4,), 7.0)
        assert_near(middle[row], narrow)
        wanted[row, 3:11] += up[adapter].double() @ narrow if adapter >= 0 else 0
    assert_near(result, wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": scales(3)}, r"scale has the shape \[3\], which does not fit"),
        ({"x2": integers(7, 4)}, "cannot multiply"),
        ({"x2": torch.ones(8, 4).to(e4m3)}, "int8 cannot be multiplied by x2 of float8_e4m3fn"),
        ({"output_dtype": f32}, "output_dtype must be one of"),
        ({"scale": scales(4, dtype=bf16)}, "scale of bfloat16 needs"),
        ({"pertoken_scale": scales(2, dtype=f16)}, "pertoken_scale must be float32"),
        ({"pertoken_scale": scales(2), "output_dtype": None}, "takes no pertoken_scale"),
        ({"bias": torch.ones(4)}, "bias must be int32"),
        ({"offset": torch.ones(4)}, "offset is for a result of int8"),
        ({"group_sizes": [1, 32]}, "three numbers"),
    ],
)
def test_what_the_kernel_of_a_product_checks_raises(options, message):
    valid = {"x1": integers(2, 8), "x2": integers(8, 4), "scale": scales(4), "output_dtype": f16}
    with pytest.raises(RuntimeError, match=f"(?s)npu_quant_matmul: .*{message}.*ERR01"):
        call("npu_quant_matmul", **valid | options)


@pytest.mark.parametrize("inner", [32, 96])
def test_float8_by_float4_with_scales_for_groups_and_for_the_result(inner):
    x, codes = torch.randn(3, inner).to(e4m3), torch.randint(16, (8, inner))
    by_group, by_column = scales(8, inner // 32, dtype=f16) * 64, scales(1, 8) * 64
    weight = (FLOAT4[codes] * by_group.repeat_interleave(32, 1)).to(e4m3)
    options = {"y_scale": packed_scales(by_column), "x2_dtype": e2m1, "group_sizes": [0, 0, 32]}
    given = x, (codes[:, ::2] + 16 * codes[:, 1::2]).byte().T, by_group.T
    assert_near(
        call("npu_quant_matmul", *given, output_dtype=f16, **options),
        x.double() @ weight.double().T * by_column,
    )
    with pytest.raises(RuntimeError, match="y_scale is for float8_e4m3fn by float4"):
        call("npu_quant_matmul", *given, output_dtype=f32, **options)

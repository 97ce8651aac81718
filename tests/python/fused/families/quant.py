import torch

import torch_npu
from fused.calls import (
    bf16,
    f16,
    f32,
    i32,
    numbers,
    ones,
    ops,
    vary,
    with_value,
)
from fused.narrow import e2m1, e4m3, e8m0, in_tiles, integers, microscaled, scales

SIZES = {"npu::npu_convert_weight_to_int4pack": {"rows": 3}}


def written_by_hand():
    r = torch.randn
    for name in ("npu_dtype_cast", "_npu_dtype_cast"):
        yield name, {"input": r(4, 8), "dtype": torch.float16}

    yield "anypu::cast_four_bits", {"input": r(4, 8), "dtype": e2m1}

    x, gamma = r(4, 16).half(), r(16).half()
    yield "npu_quantize", {"input": x, "scales": scales(16), "zero_points": integers(16), "dtype": torch.int8}
    yield "npu_anti_quant", {"x": integers(4, 16), "scale": scales(16), "offset": r(16)}
    yield "npu_trans_quant_param", {"scale": scales(16), "offset": r(16)}
    yield "npu_dynamic_quant", {"input": x, "smooth_scales": gamma}
    yield (
        "npu_kronecker_quant",
        {"x": x.view(4, 2, 8), "kronecker_p1": r(2, 2).half(), "kronecker_p2": r(8, 8).half()},
    )
    stored, exponents, _ = microscaled(4, 16, dtype=e2m1)
    yield "npu_anti_mx_quant", {"x": stored, "mxscale": exponents, "src_type": e2m1}
    yield (
        "npu_dequant_swiglu_quant",
        {"x": integers(4, 16).int(), "weight_scale": scales(16), "quant_mode": 1},
    )
    yield "npu_swiglu_mx_quant", {"x": x}
    yield "npu_clipped_swiglu", {"x": x, "group_index": torch.tensor([1, 2])}

    norm = {"x1": x, "x2": r(4, 16).half(), "gamma": gamma}
    yield "npu_add_rms_norm_quant", norm | {"scales1": scales(16), "zero_points1": integers(16).int()}

    weight = integers(16, 6)
    by_tokens = {"scale": scales(6), "pertoken_scale": scales(4), "output_dtype": bf16}
    yield "npu_quant_matmul", {"x1": integers(4, 16), "x2": weight} | by_tokens
    yield "npu_weight_quant_batchmatmul", {"x": x, "weight": weight, "antiquant_scale": scales(6, dtype=f16)}
    as_bytes = {"x1_dtype": torch_npu.hifloat8, "x2_dtype": torch_npu.hifloat8}
    factors = {"x1": torch.randint(64, (4, 2, 16)).byte(), "x2": torch.randint(64, (2, 16, 6)).byte()}
    yield "npu_transpose_quant_batchmatmul", factors | as_bytes | {"dtype": bf16, "x2_scale": scales(6)}
    yield from quantizers_by_hand(x, gamma)
    yield from products_by_hand(x, weight)


def quantizers_by_hand(x, gamma):
    ends = torch.tensor([1, 4])
    yield "npu_dynamic_quant_asymmetric", {"input": x, "smooth_scales": gamma}
    yield "npu_grouped_dynamic_block_quant", {"x": x, "group_list": ends.int()}
    yield "npu_grouped_dynamic_mx_quant", {"x": x, "group_index": ends.int()}
    yield "npu_rotate_quant", {"x": x, "rotation": torch.randn(8, 8).half()}
    yield "npu_quant_max", {"x": x, "scale": scales(2), "group_list": ends}
    yield "npu_dynamic_block_mx_quant", {"input": x}
    yield "npu_dynamic_mx_quant_with_dual_axis", {"input": x}
    yield "npu_swiglu_mx_quant_with_dual_axis", {"x": x, "group_index": ends}
    yield "_npu_swiglu_backward_mx_quant_with_dual_axis", {"x": x.repeat(1, 4), "y_grad": x.repeat(1, 2)}
    yield "npu_group_quant", {"x": x, "scale": 1 / scales(2, 16), "group_index": ends, "offset": scales(1)}
    given = {"x": x, "scale": scales(16, dtype=f16), "zero_point": integers(16), "y": integers(4, 16)}
    yield "atb::_npu_quantize_per_tensor", given
    update = {"indices": torch.tensor([1, 0]).int(), "updates": x.view(2, 2, 16), "quant_scales": scales(16)}
    yield "npu_quant_scatter", update | {"input": integers(2, 3, 16)}
    yield "npu_quant_scatter_", update | {"input": integers(2, 3, 16)}
    smoothing = {"smooth_scales": scales(2, 8), "group_index": ends.int(), "quant_mode": 1}
    yield "npu_swiglu_quant", {"x": x} | smoothing
    yield "npu_gelu_quant", {"input": x, "input_scale": gamma}
    weighted = {"x": x, "weight": scales(4, 1), "group_index": torch.tensor([1, 2])}
    yield "npu_swiglu_group_quant", weighted | {"quant_mode": 3, "output_origin": True}
    yield "npu_swiglu_group_quant_backward", weighted | {"grad_y": x[:, :8] * 2, "y_origin": x[:, 8:] * 2}
    norm = {"gamma": gamma, "beta": gamma.cos(), "scale": scales(1, dtype=f16), "offset": integers(1)}
    yield "npu_rms_norm_quant", norm | {"x": x}
    yield "npu_rms_norm_quant_v2", norm | {"x": x}
    yield "atb::_npu_quant_rms_norm", norm | {"self": x, "output": integers(4, 16)}


def products_by_hand(x, weight):
    stored, exponents, _ = microscaled(6, 64, dtype=e2m1)
    dtypes = {"x_dtype": e4m3, "weight_dtype": e2m1, "weight_scale_dtype": e8m0, "x_scale_dtype": e8m0}
    yield (
        "npu_weight_quant_preprocess",
        {"weight": stored.T, "weight_scale": exponents.transpose(0, 1)} | dtypes,
    )
    levels = {"x1_level0_scale": scales(6, 1), "x2_level0_scale": scales(1, 6)}
    levels |= {"x1_level1_scale": exponents, "x2_level1_scale": exponents.flip(0)}
    yield "npu_dual_level_quant_matmul", {"x1": stored, "x2": stored.flip(0)} | levels
    factors = {"x1": torch.randint(64, (16, 4)).byte().T, "x2": torch.randint(64, (16, 6)).byte()}
    factors |= {"x1_dtype": torch_npu.hifloat8, "x2_dtype": torch_npu.hifloat8, "x2_scale": scales(1)}
    yield "npu_add_quant_matmul", factors | {"input": torch.randn(4, 6)}
    yield "npu_add_quant_matmul_", factors | {"input": torch.randn(4, 6)}
    yield (
        "npu_quant_matmul_gelu",
        {"x1": integers(4, 16), "x2": weight, "x1_scale": scales(4), "x2_scale": scales(6)},
    )
    yield "npu_fused_matmul", {"x1": x, "x2": weight.half(), "x3": x[:, :6] * 2, "fused_op_type": "add"}
    layer = {"weight1": torch.randn(2, 16, 6).half(), "weight2": torch.randn(2, 6, 16).half()}
    yield "npu_ffn", layer | {"x": x, "activation": "silu", "expert_tokens": [1, 3], "bias1": x[:2, :6] * 2}


def quantize(shape, dtype=f16, **options):
    return ops.npu_dynamic_mx_quant(ones(*shape, dtype=dtype), dst_type=torch.float8_e4m3fn, **options)


def by_rows(dtype=f16, **options):
    return ops.npu_dynamic_quant(ones(2, 8, dtype=dtype), **options)


def by_zero_points(dtype):
    return ops.npu_quantize(ones(2, 8), ones(8, dtype=f32), ones(8, dtype=dtype), torch.qint8)


def normed(dtype):
    x = ones(2, 32, dtype=dtype)
    return ops.npu_add_rms_norm_quant(x, x, x[0], ones(32, dtype=f32), None)


def gated(width):
    return ops.npu_dequant_swiglu_quant(ones(2, width), group_index=numbers([2]), quant_mode=1)


def product(dtype=torch.int8, scale=f32, inner=4):
    x, weight = ones(2, inner, dtype=dtype), ones(inner, 2, dtype=dtype)
    return ops.npu_quant_matmul(x, weight, ones(2, dtype=scale), output_dtype=f16)


def biased(dtype):
    return ops.npu_weight_quant_batchmatmul(
        ones(2, 4), ones(4, 2, dtype=torch.int8), ones(2), bias=ones(2, dtype=dtype)
    )


def transposed(inner):
    x, weight = ones(2, 1, inner, dtype=e4m3), ones(1, inner, 128, dtype=e4m3)
    return ops.npu_transpose_quant_batchmatmul(x, weight, f16, x2_scale=ones(128, dtype=f32))


def summed(laid_out):
    x, weight = ones(1, 2, 32, dtype=torch.int8), laid_out(ones(1, 32, 32, dtype=torch.int8))
    return ops.npu_quant_matmul_reduce_sum(
        x, weight, x1_scale=ones(1, 2, dtype=f32), x2_scale=ones(32, dtype=bf16)
    )


def accumulated(laid_out):
    x = ones(2, 2, dtype=e4m3)
    return ops.npu_add_quant_matmul(ones(2, 2, dtype=f32), laid_out(x), x, ones(1, dtype=f32))


def fed_forward(experts=1, dtype=f16, **options):
    weight, tokens = ones(experts, 2, 2, dtype=dtype), [1] * experts
    return ops.npu_ffn(ones(experts, 2, dtype=dtype), weight, weight, "relu", expert_tokens=tokens, **options)


def rotated(width=128, block=32, **options):
    return ops.npu_rotate_quant(ones(2, width), ones(block, block), **options)


def normed_by_given_scale(dtype):
    return ops.npu_rms_norm_quant(ones(2, 32), ones(32), ones(32), ones(1), ones(1, dtype=dtype))


def scattered(width=32, dtype=torch.int8):
    cache, updates = ones(1, 2, width, dtype=dtype), ones(1, 1, width)
    return ops.npu_quant_scatter(cache, numbers([0], i32), updates, ones(width, dtype=f32), dst_type=dtype)


CASES = {
    "npu_quant_matmul_reduce_sum tiles": with_value(summed, torch.detach, in_tiles),
    "npu_add_quant_matmul layout": with_value(accumulated, torch.detach, torch.t),
    "npu_ffn precision": vary(fed_forward, "dtype", bf16, f16, inner_precise=1),
    "npu_ffn sizes": vary(fed_forward, "experts", 257, 256),
    "npu_rotate_quant sizes": vary(rotated, "width", 96, 128),
    "npu_rotate_quant microscaled": vary(rotated, "block", 16, 32, dst_dtype=e4m3),
    "npu_rms_norm_quant dtypes": with_value(normed_by_given_scale, i32, torch.int8),
    "npu_quant_scatter narrow-floats": vary(scattered, "dtype", e4m3, torch.int8),
    "npu_quant_scatter width": vary(scattered, "width", 24, 32),
    "npu_quantize narrow-floats": vary(by_rows, "dst_type", e4m3, torch.int8),
    "npu_quantize inference-card": vary(by_rows, "dtype", bf16, f16),
    "npu_quantize zero-points": with_value(by_zero_points, f32, i32),
    "npu_dynamic_quant mode": vary(by_rows, "quant_mode", "pertensor", "pertoken"),
    "npu_dynamic_block_quant blocks": with_value(
        lambda size: ops.npu_dynamic_block_quant(ones(2, 8), col_block_size=size), 64, 128
    ),
    "npu_add_rms_norm_quant float32": with_value(normed, f32, f16),
    "npu_dequant_swiglu_quant width": with_value(gated, 96, 128),
    "npu_swiglu_mx_quant mode": with_value(
        lambda mode: ops.npu_swiglu_mx_quant(ones(2, 64), swiglu_mode=mode), 2, 1
    ),
    "npu_swiglu_mx_quant totals": with_value(
        lambda mode: ops.npu_swiglu_mx_quant(ones(2, 64), group_index=numbers([2]), group_mode=mode), 1, 0
    ),
    "npu_quant_matmul narrow-floats": vary(product, "dtype", e4m3, torch.int8),
    "npu_quant_matmul scale": vary(product, "scale", f16, f32),
    "npu_quant_matmul sizes": vary(product, "inner", 65536, 65535),
    "npu_weight_quant_batchmatmul bias": with_value(biased, f32, f16),
    "npu_transpose_quant_batchmatmul sizes": with_value(transposed, 256, 512),
    "npu_dtype_cast one-byte-floats": with_value(
        lambda to: ops.npu_dtype_cast(ones(2), to), torch_npu.hifloat8, f32
    ),
    "npu_dynamic_mx_quant rank": vary(quantize, "shape", (1,) * 7 + (32,), (1,) * 6 + (32,)),
    "npu_dynamic_mx_quant float32": vary(quantize, "block_size", 64, 32, shape=(64,), dtype=f32),
}
MISSING = [
    (lambda: ops.npu_dynamic_mx_quant_with_dual_axis(ones(2, 64)), {"A2", "A3", "310P"}),
    (lambda: quantize((32,)), {"A2", "A3", "310P"}),
    (lambda: ops.npu_swiglu_mx_quant(ones(2, 64)), {"A2", "A3", "310P"}),
    (lambda: ops.npu_clipped_swiglu(ones(2, 64)), {"310P"}),
]

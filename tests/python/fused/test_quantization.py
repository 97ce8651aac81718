"""Operators that quantize, and those that undo it."""

import struct

import pytest
import torch

import anypu.hifloat8
import torch_npu
from fused.calls import bf16, f16, f32
from fused.checking import assert_near
from fused.narrow import (
    FLOAT4,
    assert_dynamic,
    assert_microscaled,
    assert_rounded,
    call,
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    integers,
    microscaled,
    pack_int4,
    scales,
    swiglu,
    values_of,
)

TARGETS = [(None, 127), (torch.quint4x2, 7), (e4m3, 448), (torch_npu.float8_e5m2, 57344)]


def normal(*shape, dtype=f16):
    return torch.randn(shape).to(dtype)


def rms_norm(x, gamma, beta):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gamma.double() + beta.double()


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
@pytest.mark.parametrize(("target", "top"), TARGETS)
def test_dynamic_quant(dtype, target, top):
    x, smooth = normal(2, 3, 48, dtype=dtype)[..., ::2], normal(3, 24, dtype=dtype)
    x[0, 1] = 0
    assert_dynamic(*call("npu_dynamic_quant", x, dst_type=target), x.double(), top)
    found = call("npu_dynamic_quant", x, dst_type=target, smooth_scales=smooth[0])
    assert_dynamic(*found, x.double() * smooth[0], top)
    ends = torch.tensor([2, 2, 6]).int()
    found = call("npu_dynamic_quant", x, dst_type=target, smooth_scales=smooth, group_index=ends)
    assert_dynamic(*found, x.double() * smooth[[0, 0, 2, 2, 2, 2]].view(x.shape), top)


def test_dynamic_quant_by_columns_and_as_a_whole():
    x, smooth = normal(2, 5, 8), normal(5)
    values, scale = call("npu_dynamic_quant", x, quant_mode="perchannel", smooth_scales=smooth)
    assert_dynamic(values.mT, scale, x.double().mT * smooth)
    values, scale = call("npu_dynamic_quant", x, quant_mode="pertensor")
    assert_dynamic(values.view(1, -1), scale, x.double().view(1, -1))
    assert [part.shape for part in call("npu_dynamic_quant", x[:0])] == [(0, 5, 8), (0, 5)]


def test_hifloat8_goes_there_and_back():
    x = normal(3, 16)
    codes, scale = call("npu_dynamic_quant", x, dst_type=torch_npu.hifloat8, dst_type_max=15.0)
    torch.testing.assert_close(scale, x.float().abs().amax(1) / 15)
    assert codes.equal(anypu.hifloat8.encode(x.float() / scale[:, None]))
    assert_near(call("npu_anti_quant", codes, scale[:1]), anypu.hifloat8.decode(codes).double() * scale[0])


def test_quantize():
    x, scale, zero = normal(3, 5, 8), scales(5), integers(5, bits=4)
    assert_rounded(
        call("npu_quantize", x, scale, zero, torch.qint8), x.double() / scale[:, None] + zero[:, None]
    )
    gain, shift = normal(8) * 9, normal(8)
    for target in (torch.qint8, torch.quint4x2, e4m3):
        assert_rounded(call("npu_quantize", x, gain, shift, target, 1, False), x.double() * gain + shift)
    gain = normal(1, 5, 1) * 9
    assert_rounded(call("npu_quantize", x, gain, None, torch.qint8, -2, False), x.double() * gain)


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        (torch.qint8, [0, 2, 2, -2, 127, -128]),
        (torch.quint8, [0, 2, 2, 0, 255, 0]),
        (torch.int32, [0, 2, 2, -2, 2**31 - 1, -(2**31)]),
    ],
)
def test_ties_go_to_even_and_large_values_saturate(target, wanted):
    x = torch.tensor([0.5, 1.5, 2.5, -2.5, 1e30, -torch.inf])
    assert call("npu_quantize", x, torch.ones(1), None, target).tolist() == wanted


def test_anti_quant():
    values, scale, offset = integers(3, 16, bits=4), scales(16), normal(16, dtype=f32)
    for stored in (values, pack_int4(values), values.to(e4m3)):
        found = call("npu_anti_quant", stored, scale * 100, offset=offset, dst_dtype=bf16)
        assert found.dtype == bf16
        assert_near(found, (values.double() + offset) * scale * 100)


@pytest.mark.parametrize("mode", [0, 1])
def test_trans_quant_param(mode):
    scale = torch.cat([torch.randn(60), torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2 - 2**-12, 0])])
    offset = torch.randn(64) * 200
    found = call("npu_trans_quant_param", scale, offset, mode)
    for word, one, shift in zip(found.tolist(), scale.tolist(), offset.tolist(), strict=True):
        steps = struct.unpack("I", struct.pack("f", one))[0] / 2**13
        assert (
            word
            == (round if mode else int)(steps) << 13 | max(-256, min(round(shift), 255)) % 512 << 37 | 1 << 46
        )
    assert call("npu_trans_quant_param", scale[:1], offset).shape == (64,)


def test_weights_are_packed_with_the_first_value_lowest():
    weight = integers(2, 3, 16, bits=4).int()
    assert call("npu_convert_weight_to_int4pack", weight).equal(pack_int4(weight))
    floats = torch.cat([FLOAT4, torch.tensor([5, 7, 0.25, -100, 1.1, 0, 0, 0])]).float()[None]
    packed = call("npu_convert_weight_to_int4pack", floats)
    assert packed.dtype == f32
    assert values_of(packed.view(torch.uint8)).tolist() == [[*FLOAT4.tolist(), 4, 6, 0, 0, 1, 0, 0, 0]]


@pytest.mark.parametrize(("target", "top", "rows"), [(torch.int8, 127, 1), (e4m3, 448, 64)])
def test_block_quant(target, top, rows):
    x = normal(2, 65, 130)
    values, scale = call("npu_dynamic_block_quant", x, dst_type=target, row_block_size=rows)
    assert scale.shape == (2, -(-65 // rows), 2)
    for i in (0, scale.shape[1] - 1):
        for j in range(2):
            block = (slice(None), slice(i * rows, (i + 1) * rows), slice(j * 128, (j + 1) * 128))
            assert_dynamic(values[block].flatten(1), scale[:, i, j], x[block].double().flatten(1), top)
    assert call("npu_dynamic_block_quant", x * 100, min_scale=4.0)[1].max() == 0.25


def test_kronecker_quant():
    x, left, right = normal(3, 5, 16), normal(5, 5), normal(16, 16)
    exact = x.double().flatten(1) @ torch.kron(left.double().T.contiguous(), right.double())
    values, scale = call("npu_kronecker_quant", x, left, right, 0.7, torch.int32)
    assert values.shape == (3, 5, 2)
    assert_dynamic(values.flatten(1), scale, exact, 7 / 0.7)
    assert_microscaled(*call("npu_kronecker_quant", x, left, right, dst_dtype=e2m1), exact)


@pytest.mark.parametrize("divides", [True, False])
def test_add_rms_norm_quant(divides):
    x1, x2, gamma, beta = normal(2, 3, 16), normal(2, 3, 16), normal(16), normal(16)
    gains, zero = 1 / scales(2, 16) / 3, integers(16, bits=4).int()
    first, second = 1 / gains if divides else gains
    y1, y2, x = call("npu_add_rms_norm_quant", x1, x2, gamma, first, zero, beta, second, div_mode=divides)
    assert x.equal(x1 + x2)
    assert_rounded(y1, rms_norm(x, gamma, beta) * gains[0] + zero)
    assert_rounded(y2, rms_norm(x, gamma, beta) * gains[1])


@pytest.mark.parametrize(("target", "top"), TARGETS[:3])
def test_add_rms_norm_dynamic_quant(target, top):
    x1, x2, (gamma, beta, first, second) = normal(3, 16), normal(3, 16), normal(4, 16)
    exact = rms_norm(x1 + x2, gamma, beta)

    def run(**options):
        return call("npu_add_rms_norm_dynamic_quant", x1, x2, gamma, beta=beta, y_dtype=target, **options)

    y1, y2, x, scale1, scale2 = run(smooth_scale1=first, smooth_scale2=second)
    assert x.equal(x1 + x2)
    assert_dynamic(y1, scale1, exact * first, top)
    assert_dynamic(y2, scale2, exact * second, top)
    y1, y2, _, scale1, scale2 = run(output_mask=[False, True])
    assert y1.shape == scale1.shape == ()
    assert_dynamic(y2, scale2, exact, top)


@pytest.mark.parametrize(("target", "rule"), [(e2m1, 0), (e4m3, 0), (e4m3, 1), (e5m2, 1)])
def test_microscaling_alone_and_fused(target, rule):
    x1, x2, gamma, beta = normal(3, 140), normal(3, 140), normal(140, dtype=f32), normal(140, dtype=f32)
    x, options = x1 + x2, {"dst_type": target, "scale_alg": rule}
    assert_microscaled(*call("npu_dynamic_mx_quant", x, **options), x.double(), rule)
    *found, rstd = call("npu_rms_norm_dynamic_mx_quant", x, gamma, beta=beta, **options)
    assert_microscaled(*found, rms_norm(x, gamma, beta), rule)
    assert rstd.shape == (0,)
    learnt = x1.requires_grad_(), x2.requires_grad_()
    values, total, exponents, rstd = call(
        "npu_add_rms_norm_dynamic_mx_quant", *learnt, gamma, beta=beta, **options
    )
    assert total.equal(x)
    assert_microscaled(values.detach(), exponents, rms_norm(x, gamma, beta), rule)
    assert_near(rstd, (x.double().square().mean(1, keepdim=True) + 1e-6).rsqrt())


def test_swiglu_mx_quant():
    x = normal(5, 136) * 3
    left, right = x.chunk(2, 1)
    assert_microscaled(*call("npu_swiglu_mx_quant", x), swiglu(right, left))
    options = {
        "dst_type": e4m3,
        "clamp_limit": 2.0,
        "activate_left": True,
        "group_index": torch.tensor([1, 2]),
    }
    for mode, pair in ((1, (x[:, ::2], x[:, 1::2])), (2, (left, right))):
        values, exponents = call("npu_swiglu_mx_quant", x, swiglu_mode=mode, **options)
        assert_microscaled(values[:3], exponents[:3], swiglu(*pair, 2.0, 1.702, 1.0)[:3])
    values, exponents = call("npu_swiglu_mx_quant", x.T, activate_dim=0, axis=0, dst_type=e4m3)
    assert_microscaled(values.T, exponents.transpose(0, 1), swiglu(right, left))


@pytest.mark.parametrize("dim", [0, 1])
def test_swiglu_mx_quant_scales_each_groups_columns_apart(dim):
    halves, sizes = [normal(140, 4), normal(140, 4)], torch.tensor([70, 0, 40, 20])
    options = {"activate_dim": dim, "activate_left": True, "axis": 0, "dst_type": e4m3}
    for mode, listed in enumerate([sizes, sizes.cumsum(0)]):
        values, exponents = call(
            "npu_swiglu_mx_quant", torch.cat(halves, dim), group_index=listed, group_mode=mode, **options
        )
        assert exponents.shape == (140 // 64 + 4, 4, 2)
        for rows, pairs in (
            (slice(70), slice(2)),
            (slice(70, 110), slice(2, 3)),
            (slice(110, 130), slice(3, 4)),
        ):
            assert_microscaled(values[rows].T, exponents[pairs].transpose(0, 1), swiglu(*halves)[rows].T)


def test_casts_of_four_bits():
    x = torch.tensor([[0.25, 0.75, -2.5, 100], [1.25, -0.3, 5, 3]])
    stored = call("npu_dtype_cast", x, e2m1)
    assert values_of(stored).tolist() == [[0, 1, -2, 6], [1, -0.5, 4, 3]]
    for dtype in f32, e4m3:
        assert call("npu_dtype_cast", stored, dtype, e2m1).double().equal(values_of(stored))
    assert call("npu_dtype_cast", torch.tensor([1, -2, 7, 19]).int(), torch_npu.int4).tolist() == [0xE1, 0x37]
    with pytest.raises(RuntimeError, match="for int4, input must be one of int32"):
        call("npu_dtype_cast", x, torch_npu.int4)


@pytest.mark.parametrize(
    ("mode", "wanted"), [("rint", [2, -2, 0, 4]), ("round", [3, -3, 0.5, 6]), ("floor", [2, -3, 0, 4])]
)
def test_float4_has_three_roundings(mode, wanted):
    values, _ = call("npu_dynamic_mx_quant", torch.tensor([2.5, -2.5, 0.25, 5]).half(), round_mode=mode)
    assert values_of(values).tolist() == wanted


@pytest.mark.parametrize("source", [e2m1, e4m3, e5m2])
def test_anti_mx_quant(source):
    stored, exponents, exact = microscaled(3, 70, dtype=source)
    assert call("npu_anti_mx_quant", stored, exponents.view(e8m0), src_type=source, dst_type=f32).equal(
        exact.float()
    )
    if source != e2m1:
        assert_near(
            call("npu_anti_mx_quant", stored.T, exponents.transpose(0, 1), axis=0, src_type=source), exact.T
        )


def test_clipped_swiglu():
    x = normal(4, 6, 8, dtype=f32) * 4
    assert_near(call("npu_clipped_swiglu", x), swiglu(x[..., ::2], x[..., 1::2], 7.0, 1.702, 1.0))
    options = {"dim": 1, "alpha": 0.5, "limit": 2.0, "bias": 0.25, "interleaved": False}
    found = call("npu_clipped_swiglu", x, group_index=torch.tensor([1, 2]), **options)
    assert_near(found[:3], swiglu(*x[:3].chunk(2, 1), 2.0, 0.5, 0.25))
    assert not found[3].any()
    flat = x.flatten(1)
    assert_near(
        call("npu_clipped_swiglu", x, dim=1),
        swiglu(flat[:, ::2], flat[:, 1::2], 7.0, 1.702, 1.0).view(4, 3, 8),
    )


@pytest.mark.parametrize(
    ("name", "options", "gate"),
    [
        ("", {}, lambda v: swiglu(v[:, 8:], v[:, :8])),
        ("", {"activate_left": True}, lambda v: swiglu(v[:, :8], v[:, 8:])),
        ("", {"swiglu_mode": 1, "clamp_limit": 1.0}, lambda v: swiglu(v[:, ::2], v[:, 1::2], 1, 1.702, 1)),
        ("", {"swiglu_mode": 2, "activate_left": True}, lambda v: swiglu(v[:, :8], v[:, 8:], 7, 1.702, 1)),
        ("_C_ascend::", {"swiglu_mode": 1}, lambda v: swiglu(v[:, :8], v[:, 8:])),
        ("_C_ascend::", {"swiglu_mode": 1, "clamp_limit": 1.0}, lambda v: swiglu(v[:, :8], v[:, 8:], 1)),
    ],
)
def test_dequant_swiglu_quant(name, options, gate):
    name += "npu_dequant_swiglu_quant"
    x, bias = torch.randint(-30000, 30000, (6, 16)).int(), torch.randint(-9000, 9000, (3, 16)).int()
    by_column, by_row, smooth, experts = scales(3, 16), scales(6), scales(3, 8), [0, 0, 2, 2, 2]
    given = {"weight_scale": by_column, "activation_scale": by_row, "bias": bias, "quant_scale": smooth}
    values, scale = call(name, x, group_index=torch.tensor([2, 0, 3]), quant_mode=1, **given, **options)
    exact = gate((x[:5] + bias[experts]).double() * by_column[experts] * by_row[:5, None])
    assert_dynamic(values[:5], scale[:5], exact * smooth[experts])

    x, shift = normal(6, 16), torch.tensor([3.0])
    values, _ = call(name, x, quant_scale=smooth[0], quant_offset=shift.expand(8).clone(), **options)
    assert_rounded(values, gate(x) / smooth[0] + shift)


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("npu_dynamic_quant", [normal(2, 4)], {"dst_type": torch.quint4x2}, "multiple of 8"),
        ("npu_dynamic_quant", [normal(2, 8)], {"dst_type": torch.int16}, "dst_type must be one of int8"),
        ("npu_dynamic_quant", [normal(2, 8, dtype=f32)], {}, "float16 or bfloat16"),
        ("npu_quantize", [normal(2, 8), scales(8), None, torch.qint8, -1, False], {}, "input's dtype"),
        ("npu_quantize", [normal(2, 8), scales(8), None, torch.qint8, 0], {}, r"shape \[2\]"),
        ("npu_anti_quant", [integers(2, 8), scales(8)], {"src_dtype": torch.quint4x2}, "src_dtype"),
        ("npu_dynamic_mx_quant", [normal(32)], {"scale_alg": 1}, "1 for float8"),
        ("npu_dynamic_mx_quant", [normal(32)], {"dst_type": e4m3, "round_mode": "floor"}, "round_mode"),
        ("npu_dynamic_block_quant", [normal(2, 8)], {"col_block_size": 32}, "col_block_size"),
        ("npu_dequant_swiglu_quant", [integers(2, 8).int()], {}, "needs a weight_scale"),
        ("npu_kronecker_quant", [normal(1, 2, 8), normal(2, 2), normal(8, 8), 1.5], {}, "clip_ratio"),
    ],
)
def test_what_a_kernel_checks_raises(name, args, options, message):
    with pytest.raises(RuntimeError, match=f"(?s){name}: .*{message}.*ERR01"):
        call(name, *args, **options)

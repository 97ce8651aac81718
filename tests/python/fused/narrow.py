"""Narrow dtypes as the vendor's manuals describe them, in float64 on the CPU."""

import torch
from torch.utils._pytree import tree_map_only

import anypu.hifloat8
import torch_npu
from fused.checking import on_npu

e4m3, e5m2, e8m0, e2m1 = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
    torch_npu.float4_e2m1fn_x2,
)
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
LARGEST = {e4m3: 448, e5m2: 57344, e2m1: 6}


def call(name, *args, **kwargs):
    """Takes and gives CPU tensors."""
    namespace, _, name = name.rpartition("::")
    args, kwargs = on_npu((args, kwargs))
    results = getattr(getattr(torch.ops, namespace or "npu"), name)(*args, **kwargs)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def in_tiles(weight):
    torch.npu.config.allow_internal_format = True
    try:
        return torch_npu.npu_format_cast(weight, torch_npu.Format.FRACTAL_NZ)
    finally:
        torch.npu.config.allow_internal_format = False


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def scales(*shape, dtype=torch.float32):
    """Exact in every dtype that holds a scale, the packed one included."""
    return (torch.randint(64, 128, shape) / 8192).to(dtype)


def packed_scales(values):
    return values.float().view(torch.int32).long()


def pack_int4(values):
    words = ((values.long() % 16).unflatten(-1, (-1, 8)) * 16 ** torch.arange(8)).sum(-1)
    return (words - (words >= 2**31) * 2**32).int()


def unpack_int4(words):
    return ((words.long()[..., None] // 16 ** torch.arange(8) + 8) % 16 - 8).flatten(-2)


def values_of(stored):
    """uint8 holds float4, and int32 holds int4."""
    if stored.dtype == torch.uint8:
        return FLOAT4[torch.stack([stored % 16, stored // 16], -1).flatten(-2).long()]
    return (unpack_int4(stored) if stored.dtype == torch.int32 else stored).double()


def microscaled(*shape, dtype=e4m3):
    """Random values as a tensor holds them, their exponents, and what the two mean."""
    *rows, width = shape
    stored = torch.randint(256, (*rows, width // 2)).byte() if dtype == e2m1 else torch.randn(shape).to(dtype)
    exponents = torch.randint(122, 128, (*rows, -(-width // 64), 2)).byte()
    return stored, exponents, restored(stored, exponents)


def powers_for(width, exponents):
    flat = exponents.view(torch.uint8).flatten(-2)
    return (2.0 ** (flat.double() - 127)).repeat_interleave(32, -1)[..., :width]


def restored(stored, exponents):
    values = values_of(stored)
    return values * powers_for(values.shape[-1], exponents)


def assert_rounded(stored, exact):
    """Each value is the nearest that its dtype has, but for near ties."""
    if stored.dtype in (torch.int8, torch.int32):
        top = 128 if stored.dtype == torch.int8 else 8
        grid = torch.arange(-top, top).double()
    else:
        grid = FLOAT4 if stored.dtype == torch.uint8 else torch.arange(256).byte().view(stored.dtype).double()
    least = (exact[..., None] - grid[grid.isfinite()]).abs().amin(-1)
    assert values_of(stored).shape == exact.shape
    assert ((values_of(stored) - exact).abs() <= least + 2e-5 * exact.abs() + 2e-4).all()


def hifloats(*shape):
    """Random HiFloat8 values as a tensor holds them, and what they mean."""
    stored = anypu.hifloat8.encode(torch.randn(shape))
    return stored, anypu.hifloat8.decode(stored).double()


def assert_hifloat8(stored, exact):
    grid = anypu.hifloat8.decode(torch.arange(256).byte()).double()
    least = (exact[..., None] - grid[grid.isfinite()]).abs().amin(-1)
    assert ((anypu.hifloat8.decode(stored) - exact).abs() <= least + 2e-5 * exact.abs()).all()


def block_peaks(x, rows, columns):
    """The largest magnitude in each block of the last two dimensions."""
    return torch.nn.functional.max_pool2d(x.double().abs()[None], (rows, columns), ceil_mode=True)[0]


def over_blocks(entries, rows, columns, like):
    spread = entries.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return spread[..., : like.shape[-2], : like.shape[-1]]


def assert_dynamic(stored, scale, exact, top=127):
    wanted = exact.abs().amax(-1) / top
    torch.testing.assert_close(scale, wanted.float(), rtol=2e-5, atol=0)
    assert_rounded(stored, (exact / wanted[..., None]).nan_to_num())


def assert_microscaled(stored, exponents, exact, rounds_up=False):
    width, top = exact.shape[-1], LARGEST.get(stored.dtype, 6)
    peaks = torch.nn.functional.pad(exact.abs(), (0, -width % 64)).unflatten(-1, (-1, 2, 32)).amax(-1)
    wanted = (peaks / top).log2().ceil() if rounds_up else peaks.log2().floor() - (top.bit_length() - 1)
    assert exponents.view(torch.uint8).equal((wanted + 127).clamp_min(0).byte())
    assert_rounded(stored, exact / powers_for(width, exponents))


def swiglu(a, b, limit=torch.inf, alpha=1.0, bias=0.0):
    a, b = a.double().clamp(max=limit), b.double().clamp(-limit, limit)
    return a / (1 + (-alpha * a).exp()) * (b + bias)


def by_experts(x, weights, sizes):
    """Rows past the groups give zeros."""
    experts = torch.arange(len(sizes)).repeat_interleave(torch.as_tensor(sizes))
    products = torch.einsum("mk,mkn->mn", x.double()[: len(experts)], weights.double()[experts])
    return torch.nn.functional.pad(products, (0, 0, 0, len(x) - len(experts)))

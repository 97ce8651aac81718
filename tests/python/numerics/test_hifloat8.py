import copy
import io
import itertools

import pytest
import torch

import anypu
import torch_npu
from anypu._native import C
from anypu.hifloat8 import decode, encode, fit_scale
from support import ROOT

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CODES = torch.arange(256, dtype=torch.uint8)
LINES = (ROOT / "tests/data/hifloat8-codes.tsv").read_text().splitlines()[1:]
VALUES = torch.tensor([float.fromhex(line.split()[1]) for line in LINES], dtype=torch.float64)


def inputs(dtype):
    """Every 16-bit value. For float32, every upper half with telling lower halves."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype != torch.float32:
        return upper.short().view(dtype)
    lower = [0, 1, 0xFFFF, torch.randint(2**16, upper.shape, dtype=torch.int32)]
    return torch.cat([upper << 16 | bits for bits in lower]).view(dtype)


def by_the_table(x, rounding, saturate):
    """Picks between a value's neighbours in the table, in float64."""
    grid, codes = VALUES[:128].clamp(max=49152).sort()
    magnitude = x.double().abs().nan_to_num(0).clamp(max=49152)
    below = (torch.searchsorted(grid, magnitude, right=True) - 1).clamp(max=126)
    position = (magnitude - grid[below]) / (grid[below + 1] - grid[below])
    up = position >= 0.5
    if rounding == "hybrid":
        wide = x.dtype == torch.float32
        threshold = (
            (x.view(torch.int32) & 0x3FFF) / 2**14 if wide else ((x.view(torch.int16) & 1) * 2 + 1) / 4
        )
        up = torch.where(
            (magnitude >= 2**-23) & ((magnitude < 2**-3) | (magnitude >= 16)), position >= threshold, up
        )
    code = codes[(below + up).clamp(max=126 if saturate else 127)]
    code = torch.where((x < 0) & (code != 0), code + 128, code)
    return torch.where(x.isnan(), 0 if saturate else 128, code).byte()


@pytest.mark.parametrize("instruction_set", ["portable", "avx2", "avx512"])
def test_every_path_matches_the_table(instruction_set):
    index, widest = ["portable", "avx2", "avx512"].index(instruction_set), C.numerics.widest_instruction_set()
    if index > widest:
        pytest.skip(f"this processor has no {instruction_set}")
    C.numerics.use_instruction_set(index)
    try:
        for dtype, rounding, saturate in itertools.product(DTYPES, ["ties_away", "hybrid"], [False, True]):
            x = inputs(dtype)
            assert torch.equal(encode(x, rounding, saturate), by_the_table(x, rounding, saturate))
        for dtype in DTYPES:
            codes = CODES.repeat(2)[3:]
            torch.testing.assert_close(
                decode(codes, dtype).double(), VALUES[codes.long()], rtol=0, atol=0, equal_nan=True
            )
        a, b = torch.randn(9, 70), torch.randn(70, 13)
        assert anypu.check_matmul(a, b, a @ b).ok
    finally:
        C.numerics.use_instruction_set(widest)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_any_strides(device):
    x = torch.randn(6, 70, 50, device=device) * 30
    for view in [
        lambda t: t.permute(2, 0, 1),
        lambda t: t[1:, ::3, 1::2],
        lambda t: t.flatten()[::3],
        lambda t: t[:0],
        lambda t: t[0, 0, 0],
        lambda t: t[:, :, :1].expand(6, 70, 40),
        lambda t: t[:, :, :33],
    ]:
        wanted = by_the_table(view(x).cpu().contiguous(), "ties_away", False)
        assert torch.equal(encode(view(x)).cpu(), wanted)
        assert torch.equal(decode(view(encode(x))).cpu(), VALUES[wanted.long()].float())


def test_the_vendors_cast_encodes():
    x = torch.tensor([1, -16, 1e9], device="npu")
    assert torch_npu.npu_dtype_cast(x, torch_npu.hifloat8).tolist() == [0x08, 0xC0, 0x6F]


def test_meta_kernels_and_bad_arguments():
    x = torch.empty(3, 4, device="meta").t()
    assert (encode(x).dtype, decode(encode(x), torch.half).stride()) == (torch.uint8, x.stride())
    with pytest.raises(TypeError):
        encode(torch.ones(1).double())
    with pytest.raises(TypeError):
        decode(torch.ones(1))
    with pytest.raises(ValueError):
        encode(torch.ones(1), "even")
    with pytest.raises(ValueError, match="ERR00003"):
        torch_npu.HiFloat8Tensor(data=torch.ones(1))
    with pytest.raises(ValueError):
        anypu.HiFloat8Tensor.to_hifloat8(torch.ones(1), 0)
    with pytest.raises(KeyError):
        anypu.HiFloat8Tensor(data=CODES).from_hifloat8(torch.float64)


@pytest.fixture(params=[anypu.HiFloat8Tensor, torch_npu.HiFloat8Tensor], ids=["cpu", "npu"])
def kind(request):
    return request.param


def test_views_stay_hifloat8_and_writes_are_encoded(kind):
    x = torch.randn(4, 6).bfloat16()
    tensor, rounded = kind.to_hifloat8(x), decode(encode(x), x.dtype)
    assert tensor.is_npu == (kind is torch_npu.HiFloat8Tensor) and tensor.dtype == x.dtype
    for view in [
        torch.clone,
        torch.detach,
        copy.deepcopy,
        lambda t: t.view(-1),
        lambda t: t[1:3],
        lambda t: t.transpose(0, 1).reshape(-1),
        lambda t: t.t().contiguous(),
    ]:
        assert type(view(tensor)) is kind and torch.equal(view(tensor).cpu(), view(rounded))
    assert type(tensor + 1) is type(tensor.float()) is torch.Tensor
    assert tensor.to_dtype(torch.half).dtype == torch.half and repr(tensor).startswith(
        "HiFloat8Tensor(data=tensor("
    )
    assert tensor.mul_(3) is tensor and torch.equal(tensor._data.cpu(), encode(rounded * 3))
    tensor.data = torch.tensor(1.06)
    tensor[1:, 2] = 17
    assert tensor.tolist()[:2] == [[1] * 6, [1, 1, 16, 1, 1, 1]]
    assert torch.equal(torch.empty_like(x).copy_(tensor), kind.to_hifloat8(x).copy_(tensor).cpu())


def test_inference_mode(kind):
    outside = kind.to_hifloat8(torch.eye(3))
    with torch.inference_mode():
        for tensor in [outside, kind.to_hifloat8(torch.eye(3))]:
            assert type(tensor.t().reshape(-1)) is kind and tensor.to(torch.half).dtype == torch.half
            assert torch.nn.functional.linear(tensor, tensor).tolist() == torch.eye(3).tolist()


def test_gradients_pass_straight_through(kind):
    x, gradient = torch.randn(3, 5, requires_grad=True), torch.randn(5, 3)
    kind.to_hifloat8(x, scale=4).transpose(0, 1).cpu().backward(gradient)
    assert torch.equal(x.grad, gradient.t())


def test_a_scale_keeps_tiny_values_and_survives_saving(kind):
    x = torch.randn(100) * 1e-12
    file = io.BytesIO()
    torch.save(kind.to_hifloat8(x, fit_scale(x)), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is kind and (loaded.cpu() - x).norm() < x.norm() / 16
    assert fit_scale(torch.zeros(3)) == 1

"""Run by test_card_rules.py under --fail-on refused, on a chip of each series.

The expectations come from public reports, the vendor's tests and its manuals, and not from the tables.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, complex128, float32, float64, int32, int64, nn

from anypu._native import C

SERIES = C.npu.chip().series
torch.npu.set_compile_mode(jit_compile=False)


def t(*shape, dtype=float32):
    return torch.ones(shape, dtype=dtype).npu()


def rows():
    return torch.tensor([0, 1]).npu()


def assign(table, index):
    table[index] = table[:2].clone()


def scaled_product(second=torch.float8_e4m3fn, **options):
    if torch.__version__ < "2.8":
        pytest.skip("the CPU has _scaled_mm from PyTorch 2.8")
    a, b = t(16, 16, dtype=torch.float8_e5m2), t(16, 16, dtype=second).T
    return torch._scaled_mm(a, b, t(), t(), out_dtype=bfloat16, **options)


# The series, a call, a dtype that it refuses and one that it takes.
DTYPES = {
    "expm1": ("A2 A3 950", lambda d: t(2, dtype=d).expm1(), float64, float32),
    "index": ("A2 A3 310P", lambda d: t(4, 2, dtype=d)[rows()], complex64, float64),
    "index_put": ("A2 A3", lambda d: assign(t(4, dtype=d), rows()), complex64, int64),
    "gather": ("A2 A3", lambda d: t(4, dtype=d).gather(0, rows()), complex128, int32),
    "index_add": ("A2 A3", lambda d: t(4, dtype=d).index_add(0, rows(), t(2, dtype=d)), complex64, float32),
    "randint": ("A2 A3", lambda d: torch.randint(0, 9, (3,), dtype=d, device="npu"), torch.uint64, int64),
    "randn": ("A2 A3", lambda d: torch.randn(4, dtype=d, device="npu"), torch.complex32, bfloat16),
    "cat": ("A2 A3 310P", lambda d: torch.cat([t(2, dtype=d)] * 2), torch.uint64, complex64),
    "cat float8": ("A2 A3", lambda d: torch.cat([t(2, dtype=d)] * 2), torch.float8_e4m3fn, torch.int8),
    "matmul": ("A2 A3 950", lambda d: t(2, 2, dtype=d) @ t(2, 2, dtype=d), float64, bfloat16),
    "linear": ("A2 A3 310P", lambda d: F.linear(t(2, 2, dtype=d), t(2, 2, dtype=d)), int64, torch.float16),
    "einsum": ("A2 A3", lambda d: torch.einsum("ij,jk", *[t(2, 2, dtype=d)] * 2), complex64, float32),
    "conv2d": ("A2 A3", lambda d: F.conv2d(*[t(1, 1, 2, 2, dtype=d)] * 2), float64, bfloat16),
    "sort": ("A2 A3 950", lambda d: t(4, dtype=d).sort(stable=True), float64, int64),
    "repeat_interleave": ("A2 A3", lambda d: t(2, 2, dtype=d).repeat_interleave(2, dim=1), float64, int64),
    "cumprod": ("A2 A3", lambda d: t(4, dtype=d).cumprod(0, dtype=float32), torch.bool, int32),
    "max": ("A2 A3", lambda d: t(2, 2, dtype=d).max(dim=0), int32, int64),
    "layer_norm": ("A2 A3 950", lambda d: F.layer_norm(t(2, 4, dtype=d), [4]), float64, bfloat16),
    "masked_fill": ("A2 A3", lambda d: t(4, dtype=d).masked_fill_(t(4) > 0, 0), torch.uint8, torch.int8),
    "addcdiv": ("A2 A3", lambda d: torch.addcdiv(*[t(2, dtype=d)] * 3), complex128, float32),
    "addcmul": ("A2 A3", lambda d: torch.addcmul(*[t(2, dtype=d)] * 3), torch.int16, int32),
    "var": ("A2 A3", lambda d: t(4, dtype=d).var(), float64, bfloat16),
    "cast": ("310P", lambda d: t(4).to(d), bfloat16, torch.float16),
    "cast to float8": ("A2 A3 310P", lambda d: t(4).to(d), torch.float8_e4m3fn, torch.int8),
    "cast from float8": ("A2 A3 310P", lambda d: t(4, dtype=d).half(), torch.float8_e5m2, torch.int8),
    "float8 to integers": ("950", lambda d: t(4, dtype=torch.float8_e4m3fn).to(d), int32, bfloat16),
    "float8 to float8": ("950", lambda d: t(4, dtype=d).to(torch.float8_e4m3fn), torch.float8_e5m2, float32),
    "cast of scales": ("950", lambda d: t(4, dtype=d).float(), torch.float8_e8m0fnu, torch.float8_e5m2),
}
# The series, a call that crosses a limit, and one that comes close.
LIMITS = {
    "copy": ("A2 A3 950 310P", *(lambda n=n: t(*[2] * n).transpose(0, 7).reshape(-1) for n in (9, 8))),
    "add": ("A2 A3 950 310P", *(lambda n=n: t(*[1] * n) + t(*[1] * n) for n in (9, 8))),
    "matmul": ("A2 A3 950 310P", *(lambda n=n: t(*[1] * n) @ t(1, 1) for n in (7, 6))),
    "dilation": ("A2 A3", *(lambda n=n: F.max_pool2d(t(1, 1, 4, 4), 2, dilation=n) for n in (2, 1))),
    "mixed": (
        "A2 A3",
        *(lambda d=d: F.group_norm(t(2, 4, dtype=bfloat16), 2, t(4, dtype=d)) for d in (float32, bfloat16)),
    ),
    "addcmul": ("A2 A3 950", lambda: t(2).addcmul(torch.tensor(2.0), t(2)), lambda: t(2).addcmul(t(2), t(2))),
    "addcmul's summand": (
        "A2 A3 950",
        *(lambda on=on: torch.ones((), device=on).addcmul(t(2), t(2)) for on in ("cpu", "npu")),
    ),
    "conv3d": (
        "A2 A3",
        *(lambda n=n: F.conv3d(t(1, 1, 1, 2, 2), t(1, 1, 1, 2, 2), stride=n) for n in (64, 63)),
    ),
    "two of e5m2": ("950", lambda: scaled_product(torch.float8_e5m2), scaled_product),
    "bias of float8": (
        "950",
        *(lambda d=d: scaled_product(bias=t(16, dtype=d)) for d in (torch.half, bfloat16)),
    ),
    "padding of float8": (
        "950",
        *(lambda n=n: F.pad(t(4, dtype=torch.float8_e4m3fn), (n, 0)) for n in (-1, 1)),
    ),
    "scale_result": ("950", lambda: scaled_product(scale_result=t()), scaled_product),
    "legacy": ("950", lambda: nn.LSTMCell(1, 1).npu()(t(1, 1)), lambda: t(1).tanh()),
    "index_fill": ("310P", lambda: t(4).index_fill_(0, rows(), 0), lambda: torch.where(t(4) > 0, t(4), 0)),
}


def for_this_series(cases):
    return pytest.mark.parametrize(
        "name", [name for name, case in cases.items() if SERIES in case[0].split()]
    )


def refused(words=""):
    return pytest.raises(RuntimeError, match=f"(?s)^--fail-on refused: .*operator_cases.py.*{words}")


@for_this_series(DTYPES)
def test_a_dtype_that_a_kernel_lacks(name):
    _, call, lacking, taken = DTYPES[name]
    for _ in range(3):
        call(taken)
        with refused():
            call(lacking)


@for_this_series(LIMITS)
def test_a_limit_of_a_kernel(name):
    _, crosses, comes_close = LIMITS[name]
    for _ in range(3):
        comes_close()
        with refused():
            crosses()


def test_float8_is_cast_on_the_host_in_a_transfer_and_in_printing_four_dimensions():
    weight = torch.full((4,), 1.5).to("npu", torch.float8_e4m3fn).clone()
    assert weight.to("cpu", float32).tolist() == [1.5] * 4
    assert "1.5" in repr(weight.view(1, 1, 2, 2))


def test_the_error_has_the_cards_words():
    with refused(
        "call aclnnGather failed, error code is 161002.*not implemented for DT_COMPLEX128.*ERR00100"
    ):
        t(4, dtype=complex128).gather(0, rows())


def test_a_call_that_is_wrong_anywhere_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match=r"^torch.searchsorted\(\): sorter must be a tensor of long"):
        torch.searchsorted(t(2), t(2), sorter=t(2))


def test_a_refused_call_changes_nothing():
    x = t(*[1] * 9)
    with refused():
        x.add_(x)
    assert x.cpu().item() == 1


def test_transfers_views_and_empty_tensors_pass():
    x = t(*[2] * 9, dtype=complex128)
    assert x.transpose(0, 8)[1].shape == (2,) * 8 and x.cpu().sum() == 512
    t(0, dtype=float64).expm1()


@pytest.mark.skipif(SERIES == "950", reason="its roll takes complex numbers")
def test_no_rule_fires_inside_an_operator_that_the_card_runs_whole():
    x = t(4, dtype=complex64).requires_grad_()
    with refused():
        x.roll(1)
    # PyTorch composes it of roll, forward and backward.
    torch.fft.fftshift(x).backward(t(4, dtype=complex64))


def test_with_online_compilation_the_prebuilt_kernels_rules_are_only_doubts():
    torch.npu.set_compile_mode(jit_compile=C.npu.chip().can_compile_online)
    try:
        with refused() if SERIES == "950" else torch.no_grad():
            t(2, dtype=float64).expm1()
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


@pytest.mark.skipif(SERIES not in ("A2", "A3"), reason="the vendor's test is not known to run there")
def test_wide_unsigned_integers_are_zeroed():
    for dtype in (torch.uint32, torch.uint64):
        assert torch.zeros_like(t(2, dtype=dtype)).tolist() == [0, 0]


def test_a_remembered_call_never_hides_a_refused_one():
    generator = random.Random(0)
    for _ in range(300):
        rank, dtype = generator.randint(2, 8), generator.choice([float32, torch.float16, float64])
        x = t(*[1] * rank, dtype=dtype)
        with refused() if rank > 6 or dtype == float64 else torch.no_grad():
            x @ x


@pytest.mark.skipif(SERIES == "310P", reason="it is a card for inference")
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_ordinary_layers_train(dtype):
    layers = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(8, 4, 2), nn.AdaptiveAvgPool2d(4)),
        *(
            nn.Flatten(2),
            nn.TransformerEncoderLayer(16, 2, 16, activation="gelu"),
            nn.Flatten(),
            nn.Linear(64, 3),
        ),
    ).npu()
    optimizer = torch.optim.AdamW(layers.parameters())
    with torch.autocast("npu", bfloat16, enabled=dtype == bfloat16):
        loss = F.cross_entropy(layers(torch.randn(2, 3, 8, 8, device="npu")), rows())
    loss.backward()
    nn.utils.clip_grad_norm_(layers.parameters(), 1)
    optimizer.step()
    assert "device='npu:0'" in repr(loss) and loss.isfinite()

"""Matrix products keep the CPU's bits, also where a recurring one moves to anypu's own kernel."""

import random
from pathlib import Path

import pytest
import torch

from support import counted

pytestmark = pytest.mark.host_only("a GPU has kernels of its own")
PROCESSOR = Path("/proc/cpuinfo").read_text()
HAS_OWN_KERNEL = (
    "AuthenticAMD" in PROCESSOR and "avx512_vp2intersect" in PROCESSOR and torch.backends.mkl.is_available()
)


@pytest.fixture(autouse=True)
def _settings_restored():
    threads = torch.get_num_threads()
    yield
    torch.npu.synchronize()
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("highest")


def assert_same_bits(product, *operands):
    expected, on_device = product(*operands), [operand.npu() for operand in operands]
    for _ in range(5):
        actual = product(*on_device).cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_layout_and_number_of_threads(seed):
    pick = random.Random(seed)
    rows, depth, columns = (pick.choice([64, 256, pick.randrange(60, 1200)]) for _ in range(3))
    left, right = (
        pick.choice([torch.randn(size), torch.randn(size[::-1]).T])
        for size in [(rows, depth), (depth, columns)]
    )
    left[1, -1], left[2, 0], left[3] = float("inf"), float("nan"), 1e-42
    left[4], left[5], right[:, 0] = 0.0, -1e-30, -right[:, 0].abs()
    right[:, 1] = 1e-30
    for threads in pick.sample([1, 2, 3, 5], 2):
        torch.set_num_threads(threads)
        assert_same_bits(torch.mm, left, right)
        assert_same_bits(torch.addmm, torch.randn(columns), left, right)


def test_the_own_kernel_takes_plain_products_alone():
    torch.set_num_threads(2)
    left, right, bias = torch.randn(512, 256), torch.randn(256, 320), torch.randn(320)
    with counted() as change:
        assert_same_bits(torch.addmm, bias, left, right)
    assert (change["matched_products"] > 0) == HAS_OWN_KERNEL

    with counted() as change:
        assert_same_bits(lambda *operands: torch.addmm(*operands, alpha=2), bias, left, right)
        assert_same_bits(lambda *operands: torch.addmm(*operands, beta=0), bias, left, right)
        assert_same_bits(torch.addmm, torch.randn(512, 320), left, right)
        assert_same_bits(lambda left, right: left[:, 1:] @ right[1:], left, right)
        assert_same_bits(torch.mm, left.double(), right.double())
        torch.set_float32_matmul_precision("medium")
        assert_same_bits(torch.addmm, bias, left, right)
    assert change["matched_products"] == 0

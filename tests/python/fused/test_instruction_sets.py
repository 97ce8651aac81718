"""The vector kernels on the paths that this processor would not choose."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from anypu._native import C

pytestmark = pytest.mark.host_only("a GPU has no use for them")


def formulas(x, gamma):
    gate, value = x.chunk(2, -1)
    turned = torch.cat([-value, gate], -1)
    return [F.rms_norm(x, gamma.shape, gamma, 1e-6), F.silu(gate) * value, x * gamma + turned * gamma]


def kernels(x, gamma):
    angles = gamma.view(1, 1, 1, -1)
    return [
        torch_npu.npu_rms_norm(x, gamma, 1e-6)[0],
        torch_npu.npu_swiglu(x),
        torch_npu.npu_rotary_mul(x, angles, angles),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_instruction_set_gives_the_formulas_values(dtype):
    # The width leaves a remainder after the vector loop.
    x, gamma = torch.randn(2, 3, 2, 70).to(dtype), torch.randn(70).to(dtype)
    expected = formulas(x.double(), gamma.double())
    for instruction_set in range(C.numerics.widest_instruction_set() + 1):
        C.numerics.use_instruction_set(instruction_set)
        try:
            actual = [result.cpu().double() for result in kernels(x.npu(), gamma.npu())]
        finally:
            C.numerics.use_instruction_set(C.numerics.widest_instruction_set())
        torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-5)

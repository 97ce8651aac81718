"""Compares an operator on npu with a formula in float64 on the CPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def on_npu(values):
    """Copies every tensor, keeping its strides."""

    def move(tensor):
        moved = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="npu")
        return moved.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, values)


def in_float64(values):
    def widen(tensor):
        wide = tensor.detach().double() if tensor.is_floating_point() else tensor
        return wide.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, widen, values)


def leaf(*shape, dtype=torch.float32, strided=False):
    """`strided` leaves gaps in the last dimension, which the one-pass kernels do not take."""
    values = torch.randn(*shape, 2, dtype=dtype)[..., 0] if strided else torch.randn(shape, dtype=dtype)
    return values.requires_grad_()


def assert_near(actual, expected, dtype=None):
    tolerance = _TOLERANCE[dtype or actual.dtype]
    size = max(1.0, expected.detach().square().mean().sqrt().item()) if expected.numel() else 1.0
    torch.testing.assert_close(
        actual.cpu().double(), expected.double(), rtol=tolerance, atol=tolerance * size
    )


def check(operator, formula, *args, **kwargs):
    """Compares the results that the formula gives, and the gradients through all that have one."""
    given, wide = on_npu((args, kwargs)), in_float64((args, kwargs))
    results = operator(*given[0], **given[1])
    pairs = list(zip(tree_leaves(results), tree_leaves(formula(*wide[0], **wide[1])), strict=False))
    for actual, expected in pairs:
        assert_near(actual, expected)
    dtype = pairs[0][0].dtype
    assert dtype == tree_leaves(args)[0].dtype

    inputs = [
        (mine, theirs)
        for mine, theirs in zip(tree_leaves(given), tree_leaves(wide), strict=True)
        if isinstance(mine, torch.Tensor) and mine.requires_grad
    ]
    if inputs:
        actual, expected = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        grads = [torch.randn(result.shape, dtype=result.dtype) for result in actual]
        torch.autograd.backward(actual, on_npu(grads))
        torch.autograd.backward(expected, in_float64(grads))
        for mine, theirs in inputs:
            assert_near(mine.grad, theirs.grad, dtype)
    return results

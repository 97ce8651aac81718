"""Samples for PyTorch's operator database."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database


def sample_inputs_normal_tensor_second(
    self: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[Any]:
    """For `torch.normal`, with a tensor of means and a number or a tensor as the deviation."""
    cases: list[Any] = [([3, 4], 0.3, {}), ([3, 55], 0, {}), ([5, 6, 7, 8], [5, 6, 7, 8], {})]
    return database.sample_inputs_normal_common(self, device, dtype, requires_grad, cases, **kwargs)


def sample_inputs_median_custom(
    self: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[Any]:
    """Two empty matrices, and then a reduction's samples."""
    for shape in ((2, 0), (0, 2)):
        yield database.SampleInput(
            torch.empty(shape, device=device, dtype=dtype, requires_grad=requires_grad)
        )
    yield from database.sample_inputs_reduction(self, device, dtype, requires_grad, **kwargs)

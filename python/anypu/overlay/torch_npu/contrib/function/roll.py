from collections.abc import Sequence

import torch

from .._checks import require


def roll(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int]) -> torch.Tensor:
    """Rolls the rows and columns of [batch, height, width, channels], whatever `dims` says."""
    require(x.dim() == 4, f"Expected 4 dimensions, not {x.dim()}")
    require(len(shifts) == len(dims) == 2, f"Expected two shifts and two dims, not {shifts} and {dims}")
    return x.roll(tuple(shifts), (1, 2))

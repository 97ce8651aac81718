import torch

from ...utils._error_code import ErrCode
from .._checks import require


def npu_fast_condition_index_put(x: torch.Tensor, condition: torch.Tensor, value: float) -> torch.Tensor:
    """A copy of `x` that holds the value where the condition is true. The host does not wait for it."""
    require(
        condition.dtype == torch.bool,
        f"Expected a condition of bool, not {condition.dtype}",
        ErrCode.TYPE,
        TypeError,
    )
    # 0 and 1 keep an integer tensor's dtype, even when they are floats.
    return torch.where(condition, int(value) if value in (0, 1) else value, x)

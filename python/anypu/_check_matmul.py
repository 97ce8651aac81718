"""Checks a matrix product without computing it again."""

from dataclasses import dataclass

import torch

from ._native import C

_PRECISIONS = ["full", "tf32", "float16", "bfloat16"]


@dataclass(frozen=True, eq=False)
class MatmulCheck:
    """Suspect indices, on the CPU: 1-D for a single product, and for a batch as `nonzero` gives them.

    `unchecked` counts the rows and columns that hold a NaN or an infinity which the operands explain.
    """

    rows: torch.Tensor
    columns: torch.Tensor
    unchecked: int

    @property
    def ok(self) -> bool:
        return self.rows.numel() == 0 and self.columns.numel() == 0

    def __bool__(self) -> bool:
        raise TypeError("The truth of a MatmulCheck is ambiguous. Use its `ok`.")


def check_matmul(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, precision: str | None = None
) -> MatmulCheck:
    """Finds the rows and columns in which `c` differs from `a @ b` by more than rounding explains.

    It takes quadratic time, changes nothing, and waits for the device.

    Args:
        precision: What operands or partial sums may have been cut to: "full" (nothing), "tf32" (or HF32),
            "float16" or "bfloat16". The default is what the device's flags allow now.
    """
    if precision is None:
        return MatmulCheck(*C.numerics.check_matmul(a, b, c, -1))
    name = str(precision).strip().lower()
    if name not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, but is {precision!r}")
    return MatmulCheck(*C.numerics.check_matmul(a, b, c, _PRECISIONS.index(name)))

import torch

from ...utils._error_code import ErrCode, ops_error

__all__ = ["dropout_with_byte_mask"]


def _check_dropout(p: float, inplace: bool) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be in [0, 1], but is {p}" + ops_error(ErrCode.VALUE))
    if inplace:
        raise ValueError("Dropout with a byte mask has no in-place form" + ops_error(ErrCode.NOT_SUPPORT))


def dropout_with_byte_mask(
    input1: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """Ordinary dropout, for npu tensors only."""
    _check_dropout(p, inplace)
    return torch.ops.npu.dropout_with_byte_mask(input1, p, training)

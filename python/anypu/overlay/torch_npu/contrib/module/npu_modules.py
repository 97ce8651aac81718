import torch

from ..function.npu_functional import _check_dropout, dropout_with_byte_mask

__all__ = ["DropoutWithByteMask"]


class DropoutWithByteMask(torch.nn.Module):
    """Ordinary dropout, for npu tensors only. `max_seed` has no effect, as with the vendor."""

    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 1023) -> None:
        super().__init__()
        _check_dropout(p, inplace)
        self.p = p
        self.inplace = inplace

    def forward(self, input1: torch.Tensor) -> torch.Tensor:
        return dropout_with_byte_mask(input1, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}"

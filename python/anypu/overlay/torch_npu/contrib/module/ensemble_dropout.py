from typing import Any

import torch

from ...utils._error_code import ErrCode
from .._checks import require
from ._masks_ahead import MasksAhead

__all__ = ["NpuCachedDropout", "NpuFairseqDropout"]

_masks = MasksAhead()


class NpuCachedDropout(torch.nn.Dropout):
    """Drops from the second step after `enable_dropout_ensemble` on. As the vendor's, also in evaluation."""

    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p)
        self.module_name = module_name

    def forward(self, x: Any) -> Any:
        """Given a list of a shape, a dtype and a device, it returns a mask of bits, or None."""
        is_tensor = isinstance(x, torch.Tensor)
        require(is_tensor or isinstance(x, list), "Expected a tensor or a list", ErrCode.TYPE, RuntimeError)
        shape, dtype, device = (x.shape, x.dtype, x.device) if is_tensor else x
        if self.p == 0 or not _masks.take((tuple(shape), dtype, device, self.p)):
            return x if is_tensor else None
        if is_tensor:
            return torch.dropout(x, self.p, True)
        return torch.ops.npu.npu_dropout_gen_mask(shape, self.p, dtype=dtype, device=device)

    @classmethod
    def enable_dropout_ensemble(cls, model: torch.nn.Module) -> None:
        model.register_forward_hook(_masks.refill)


NpuFairseqDropout = NpuCachedDropout

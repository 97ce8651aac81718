from typing import Any

import torch
from torch.nn.modules import _functions

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_functions.SyncBatchNorm):
    """PyTorch's function, under the vendor's name for its input."""

    @staticmethod
    def forward(
        self: Any,
        input_tensor: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        eps: float,
        momentum: float,
        process_group: Any,
        world_size: int,
    ) -> torch.Tensor:
        return _functions.SyncBatchNorm.forward(
            self,
            input_tensor,
            weight,
            bias,
            running_mean,
            running_var,
            eps,
            momentum,
            process_group,
            world_size,
        )

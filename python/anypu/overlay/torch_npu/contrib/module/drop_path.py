import torch

from ._masks_ahead import MasksAhead

__all__ = ["NpuDropPath"]

_masks = MasksAhead()


class NpuDropPath(torch.nn.Module):
    """Drops whole samples in training, from the second step after `enable_droppath_ensemble` on."""

    def __init__(self, drop_prob: float | None = None) -> None:
        super().__init__()
        if drop_prob is None:
            raise TypeError("NpuDropPath needs a drop_prob")
        self.drop_prob, self.keep_prob = drop_prob, 1 - drop_prob

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.drop_prob == 0 or not self.training or not _masks.take((x.shape, x.dtype, x.device)):
            return x
        is_kept = torch.rand(len(x), *[1] * (x.dim() - 1), device=x.device) < self.keep_prob
        return x / self.keep_prob * is_kept

    @classmethod
    def enable_droppath_ensemble(cls, model: torch.nn.Module) -> None:
        model.register_forward_pre_hook(_masks.refill)

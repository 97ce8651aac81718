import torch

from .._checks import require

__all__ = ["PSROIPool"]


class PSROIPool(torch.nn.Module):
    """Position-sensitive pooling. The regions are [batch, 5, count]."""

    def __init__(
        self,
        pooled_height: int = 7,
        pooled_width: int = 7,
        spatial_scale: float = 1 / 16,
        group_size: int = 7,
        output_dim: int = 22,
    ) -> None:
        super().__init__()
        require(
            pooled_height == pooled_width == group_size,
            "pooled_height, pooled_width and group_size must be equal",
        )
        self.spatial_scale, self.group_size, self.output_dim = spatial_scale, group_size, output_dim

    def forward(self, features: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        return torch.ops.npu.npu_ps_roi_pooling(
            features, rois, self.spatial_scale, self.group_size, self.output_dim
        )

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)}" for name in ("spatial_scale", "group_size", "output_dim")
        )

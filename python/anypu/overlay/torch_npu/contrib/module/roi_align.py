from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import require

__all__ = ["ROIAlign"]


class _ROIAlign(torch.autograd.Function):
    """The operator has no gradient of its own."""

    @staticmethod
    def forward(
        ctx: Any,
        image: Tensor,
        regions: Tensor,
        size: Sequence[int],
        scale: float,
        samples: int,
        aligned: bool,
    ) -> Tensor:
        height, width = size
        end_mode = 3 if aligned else 0
        ctx.save_for_backward(regions)
        ctx.options = image.shape, width, height, scale, samples, end_mode
        return torch.ops.npu.npu_roi_align(image, regions, scale, height, width, samples, end_mode)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.npu.npu_roi_alignbk(grad, *ctx.saved_tensors, *ctx.options), *[None] * 5


roi_align = _ROIAlign.apply


class ROIAlign(torch.nn.Module):
    """Each region is its image's index and two corners. With `aligned`, pixels' centres lie at halves."""

    def __init__(
        self, output_size: Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input_tensor: Tensor, rois: Tensor) -> Tensor:
        require(rois.shape[1:] == (5,), f"Expected regions of [count, 5], not {list(rois.shape)}")
        return roi_align(
            input_tensor.float(),
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
        )

    def extra_repr(self) -> str:
        names = "output_size", "spatial_scale", "sampling_ratio", "aligned"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

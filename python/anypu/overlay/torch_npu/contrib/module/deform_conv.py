"""Deformable convolution whose samples are weighted by a mask, in float32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

__all__ = ["ModulatedDeformConv", "ModulatedDeformConv2dFunction"]


class ModulatedDeformConv2dFunction(torch.autograd.Function):
    """The first index sorts the offsets' channels for the operator, and the second undoes that."""

    @staticmethod
    def forward(
        ctx: Any,
        input_tensor: Tensor,
        offset_ori: Tensor,
        mask: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        with_bias: bool = False,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        sort_index_for_npu_fp: Any = None,
        sort_index_for_npu_bp: Any = None,
    ) -> Tensor:
        image = input_tensor.float()
        offsets = torch.cat([offset_ori.index_select(1, sort_index_for_npu_fp).float(), mask.float()], 1)
        window = weight.shape[2:], [1, 1, stride, stride], [padding] * 4, [1, 1, dilation, dilation]
        ctx.options, ctx.with_bias = (*window, groups, deformable_groups), with_bias
        result, samples = torch.ops.npu.npu_deformable_conv2d(image, weight, offsets, bias, *ctx.options)
        ctx.save_for_backward(image, samples, weight, offsets, sort_index_for_npu_bp)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        image, *saved, unsort = ctx.saved_tensors
        of_image, of_weight, of_offsets, of_bias = torch.ops.npu.npu_deformable_conv2dbk(
            image, grad_output, *saved, *ctx.options
        )
        of_moves, of_mask = of_offsets.index_select(1, unsort), of_offsets[:, len(unsort) :]
        return of_image, of_moves, of_mask, of_weight, of_bias if ctx.with_bias else None, *[None] * 8


class ModulatedDeformConv(nn.Module):
    """With `pack` it predicts the offsets and the mask. Otherwise it takes the image and those as a tuple."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
        pack: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, _pair(kernel_size)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.deformable_groups, self.with_bias, self.pack = groups, deformable_groups, bias, pack
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        points = deformable_groups * self.weight[0, 0].numel()
        if pack:
            self.conv_offset = nn.Conv2d(in_channels, 3 * points, kernel_size, stride, padding)
        # Each point has y and then x, and the operator takes every x and then every y.
        self._sort = torch.arange(2 * points).view(points, 2).flip(1).T.flatten().int()
        self._unsort = self._sort.argsort().int()
        self.init_param()

    def init_param(self) -> None:
        bound = (self.in_channels * self.weight[0, 0].numel()) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound) if parameter is self.weight else nn.init.zeros_(
                parameter
            )

    def forward(self, x: Any) -> Tensor:
        if self.pack:
            offsets, logits = self.conv_offset(x).tensor_split([len(self._sort)], 1)
            x = x, offsets, logits.sigmoid()
        self._sort, self._unsort = self._sort.to(x[0].device), self._unsort.to(x[0].device)
        window = self.stride, self.padding, self.dilation, self.groups, self.deformable_groups
        return ModulatedDeformConv2dFunction.apply(
            *x, self.weight, self.bias, self.with_bias, *window, self._sort, self._unsort
        )


DCNv2 = ModulatedDeformConv

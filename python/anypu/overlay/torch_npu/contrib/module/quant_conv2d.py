from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from ...utils._error_code import unsupported
from .._checks import require
from ._frozen import add_frozen

__all__ = ["QuantConv2d"]


class QuantConv2d(torch.nn.Module):
    """A scaled convolution of int8. Programs fill its parameters. `device` and `dtype` are unused."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        output_dtype: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        offset: bool = False,
        offset_x: int = 0,
        round_mode: str = "rint",
        input_dtype: Any = None,
        weight_dtype: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        require(not offset, "offset must be False")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = map(
            _pair, (kernel_size, stride, padding, dilation)
        )
        self.offset_x, self.round_mode = offset_x, round_mode
        self.input_dtype, self.weight_dtype, self.output_dtype = input_dtype, weight_dtype, output_dtype
        add_frozen(self, "weight", out_channels, in_channels // groups, *self.kernel_size)
        add_frozen(self, "scale", out_channels, dtype=torch.int64)
        add_frozen(self, "bias", out_channels, wanted=bias)
        add_frozen(self, "offset", wanted=False)

    def forward(self, quant_conv2d_input: Tensor) -> Tensor:
        if (quant_conv2d_input.dtype, self.output_dtype, self.offset_x) != (torch.int8, torch.float16, 0):
            raise unsupported("This QuantConv2d", "it computes only from int8 to float16, without offset_x")
        scale = (
            torch.ops.npu.npu_trans_quant_param(self.scale) if self.scale.is_floating_point() else self.scale
        )
        windows = self._windows_of(quant_conv2d_input)
        biases = [None] * self.groups if self.bias is None else self.bias.chunk(self.groups)
        groups = (
            windows.chunk(self.groups, 3),
            self.weight.chunk(self.groups),
            scale.chunk(self.groups),
            biases,
        )
        products = [
            torch.ops.npu.npu_quant_matmul(
                x.flatten(3).flatten(0, 2), weight.flatten(1).T, scales, bias=bias, output_dtype=torch.float16
            )
            for x, weight, scales, bias in zip(*groups, strict=True)
        ]
        return torch.cat(products, 1).unflatten(0, windows.shape[:3]).movedim(3, 1).contiguous()

    def _windows_of(self, images: Tensor) -> Tensor:
        """As [batch, row, column, channel, window's row, window's column]."""
        rows, columns = self.padding
        windows = torch.nn.functional.pad(images, (columns, columns, rows, rows))
        for axis, size, step, gap in zip((2, 3), self.kernel_size, self.stride, self.dilation, strict=True):
            windows = windows.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
        return windows.movedim(1, 3)

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from .._checks import require
from ._frozen import add_frozen

__all__ = ["QuantConv2d"]


class QuantConv2d(torch.nn.Module):
    """`npu_quant_conv2d` as a layer. Programs fill its parameters. `device` and `dtype` are unused."""

    scale: Tensor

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
        scale = (
            torch.ops.npu.npu_trans_quant_param(self.scale) if self.scale.is_floating_point() else self.scale
        )
        names = (
            "groups",
            "offset_x",
            "round_mode",
            "output_dtype",
            "bias",
            "offset",
            "input_dtype",
            "weight_dtype",
        )
        options = {name: getattr(self, name) for name in names}
        window = self.stride, self.padding, self.dilation
        return torch.ops.npu.npu_quant_conv2d(quant_conv2d_input, self.weight, scale, *window, **options)

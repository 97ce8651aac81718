from typing import Any

import torch
from torch import Tensor

from ...utils._error_code import ErrCode
from .._checks import require
from ._frozen import add_frozen

__all__ = ["LinearQuant"]


class LinearQuant(torch.nn.Module):
    """`npu_quant_matmul` as a layer. Programs fill its parameters. `device` and `dtype` are unused."""

    weight: Tensor
    scale: Tensor
    offset: Tensor | None
    pertoken_scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        offset: bool = False,
        pertoken_scale: bool = False,
        device: Any = None,
        dtype: Any = None,
        output_dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.output_dtype = in_features, out_features, output_dtype
        add_frozen(self, "weight", out_features, in_features)
        add_frozen(self, "scale", out_features)
        add_frozen(self, "offset", out_features, wanted=offset, dtype=torch.float32)
        add_frozen(self, "pertoken_scale", out_features, wanted=pertoken_scale, dtype=torch.float32)
        add_frozen(self, "bias", out_features, wanted=bias, dtype=torch.int32)

    def forward(self, linear_quant_input: Tensor) -> Tensor:
        dtypes = linear_quant_input.dtype, self.weight.dtype
        message = f"input and weight should be both torch.int32 or both torch.int8, not {dtypes}"
        require(set(dtypes) in ({torch.int8}, {torch.int32}), message, ErrCode.TYPE)
        scale = self.scale
        takes_plain_scale = self.pertoken_scale is not None or self.output_dtype in (
            torch.bfloat16,
            torch.int32,
        )
        if scale.dtype == torch.float32 and not takes_plain_scale:
            scale = torch.ops.npu.npu_trans_quant_param(scale, self.offset)
        options = {name: getattr(self, name) for name in ("offset", "pertoken_scale", "bias", "output_dtype")}
        return torch.ops.npu.npu_quant_matmul(linear_quant_input, self.weight.mT, scale, **options)

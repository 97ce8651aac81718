from typing import Any

import torch

from ...utils._error_code import ErrCode
from .._checks import require, warn_deprecated
from .linear_quant import LinearQuant

__all__ = ["LinearA8W8Quant"]

_DTYPES = {
    "scale": (torch.int64, torch.float32, torch.bfloat16),
    "offset": (torch.float32,),
    "bias": (torch.int32, torch.bfloat16, torch.float16, torch.float32),
    "pertoken_scale": (torch.float32,),
    "output_dtype": (torch.int8, torch.float16, torch.bfloat16),
}


class LinearA8W8Quant(LinearQuant):
    """The older form of `LinearQuant`, which takes fewer dtypes."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        warn_deprecated("module.LinearA8W8Quant", "LinearQuant")

    def forward(self, linear_quant_input: torch.Tensor) -> torch.Tensor:
        for name, allowed in _DTYPES.items():
            dtype = getattr(given := getattr(self, name), "dtype", given)
            require(
                dtype in (None, *allowed), f"{name} should be one of {allowed}, not {dtype}", ErrCode.TYPE
            )
        return super().forward(linear_quant_input)

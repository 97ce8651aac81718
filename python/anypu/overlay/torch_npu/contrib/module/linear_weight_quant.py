from typing import Any

import torch
from torch import Tensor

from ._frozen import add_frozen

__all__ = ["LinearWeightQuant"]


def _transposed(tensor: Any) -> Any:
    return tensor.T if tensor is not None and tensor.dim() == 2 else tensor


class LinearWeightQuant(torch.nn.Module):
    """`npu_weight_quant_batchmatmul` as a layer. The weight and its scales have a row for each output."""

    weight: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        antiquant_offset: bool = False,
        quant_scale: bool = False,
        quant_offset: bool = False,
        antiquant_group_size: int = 0,
        inner_precise: int = 0,
        weight_dtype: Any = None,
    ) -> None:
        super().__init__()
        self.antiquant_group_size, self.inner_precise = antiquant_group_size, inner_precise
        self.weight_dtype = weight_dtype
        add_frozen(self, "weight", out_features, in_features, device=device)
        vectors = {
            "antiquant_scale": True,
            "antiquant_offset": antiquant_offset,
            "quant_scale": quant_scale,
            "quant_offset": quant_offset,
            "bias": bias,
        }
        for name, wanted in vectors.items():
            add_frozen(self, name, out_features, wanted=wanted, device=device)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.npu.npu_weight_quant_batchmatmul(
            x,
            self.weight.mT,
            _transposed(self.antiquant_scale),
            _transposed(self.antiquant_offset),
            self.quant_scale,
            self.quant_offset,
            self.bias,
            self.antiquant_group_size,
            self.inner_precise,
            weight_dtype=self.weight_dtype,
        )

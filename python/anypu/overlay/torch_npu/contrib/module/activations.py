import torch

from .._checks import warn_deprecated


class Mish(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        warn_deprecated("module.Mish", "torch.nn.Mish")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.npu.npu_mish(x)


class SiLU(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        warn_deprecated("module.SiLU", "torch.nn.SiLU")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.npu.npu_silu(x)


Swish = SiLU

"""YOLOv5's first layer, which folds each square of four pixels into channels."""

from typing import Any

import torch
from torch import Tensor, nn


def autopad(k: Any, p: Any = None) -> Any:
    """Half the kernel, unless a padding is given."""
    if p is not None:
        return p
    return k // 2 if isinstance(k, int) else [autopad(each) for each in k]


def fast_slice(x: Tensor) -> list[Tensor]:
    return [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]


class Conv(nn.Module):
    """Takes the channels in and out, the kernel, stride, padding and groups, and whether to activate."""

    def __init__(
        self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c1, c2, k, stride=s, padding=autopad(k, p), groups=g, bias=False)
        self.bn = nn.BatchNorm2d(c2)
        self.act = nn.LeakyReLU(0.1) if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fuseforward(self, x: Tensor) -> Tensor:
        """For when the norm has been folded into the convolution."""
        return self.act(self.conv(x))


class Focus(nn.Module):
    def __init__(
        self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: bool = True
    ) -> None:
        super().__init__()
        self.conv = Conv(4 * c1, c2, k, s, p, g, act)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat(fast_slice(x), 1))

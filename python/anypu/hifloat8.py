"""HiFloat8, the 8-bit float of Ascend hardware. Values travel in uint8 tensors. See docs/hifloat8.md."""

import torch

# Loading the library defines the operators.
from ._native import C as _C  # noqa: F401

__all__ = ["decode", "encode", "fit_scale"]

_LARGEST = 32768


def encode(x: torch.Tensor, rounding: str = "ties_away", saturate: bool = False) -> torch.Tensor:
    """The HiFloat8 bytes of a float32, float16 or bfloat16 tensor.

    Args:
        rounding: "ties_away", or "hybrid", which is meant for gradients.
        saturate: Turns overflow and infinity into ±32768, and NaN into 0.
    """
    return torch.ops.anypu.hifloat8_encode.default(x, rounding, saturate)


def decode(bytes: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values of HiFloat8 bytes. They are exact in float32, float16 and bfloat16."""
    return torch.ops.anypu.hifloat8_decode.default(bytes, dtype)


def fit_scale(x: torch.Tensor) -> torch.Tensor:
    """A power of two to divide by: typical values land near 1, where HiFloat8 is finest. None overflows."""
    if x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    magnitudes = x.detach().float().abs().nan_to_num(0, 0)
    largest = magnitudes.amax()
    typical = (magnitudes / largest).square().mean().sqrt() * largest
    exponent = torch.maximum(typical.log2().round(), (largest / _LARGEST).log2().ceil())
    return exponent.nan_to_num(0).clamp(-126, 127).exp2()

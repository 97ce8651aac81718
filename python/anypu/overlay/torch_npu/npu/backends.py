"""Choices between libraries and kernels."""

import warnings

import torch
from torch.backends import cuda

from ..utils._error_code import ErrCode, pta_error

__all__ = [
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "math_sdp_enabled",
    "mem_efficient_sdp_enabled",
    "preferred_linalg_library",
    "sdp_kernel",
]

# As on a card, these are PyTorch's own process-wide switches.
enable_flash_sdp, flash_sdp_enabled = cuda.enable_flash_sdp, cuda.flash_sdp_enabled
enable_math_sdp, math_sdp_enabled = cuda.enable_math_sdp, cuda.math_sdp_enabled
enable_mem_efficient_sdp = cuda.enable_mem_efficient_sdp
mem_efficient_sdp_enabled = cuda.mem_efficient_sdp_enabled
sdp_kernel = cuda.sdp_kernel


def preferred_linalg_library(backend: object = None) -> torch._C._LinalgBackend:
    """As on a card, there is nothing to choose."""
    warnings.warn("torch.npu.preferred_linalg_library has no effect.", stacklevel=2)
    return torch._C._LinalgBackend.Default


class _FFTPlanCache:
    """Transforms keep no plans here, so it stays empty. Its capacity is checked and stored."""

    __slots__ = ("_capacity",)

    def __init__(self) -> None:
        self._capacity = 10

    @property
    def size(self) -> int:
        return 0

    @property
    def max_size(self) -> int:
        return self._capacity

    @max_size.setter
    def max_size(self, plans: int) -> None:
        if not 1 <= plans <= 99:
            raise RuntimeError(f"max_size must be from 1 to 99, not {plans}" + pta_error(ErrCode.VALUE))
        self._capacity = plans

    def clear(self) -> None:
        """There is nothing to clear."""


fft_plan_cache = _FFTPlanCache()

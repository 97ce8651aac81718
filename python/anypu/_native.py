"""Loads the native library, after checking that it was compiled for the installed PyTorch."""

import torch

from . import _build_info


def _release(version: str) -> str:
    # The CPU and CUDA builds of one release share their interface.
    return version.partition("+")[0]


if (
    _release(torch.__version__) != _release(_build_info.TORCH_VERSION)
    or torch.compiled_with_cxx11_abi() != _build_info.TORCH_CXX11_ABI
):
    raise ImportError(
        f"anypu was compiled against PyTorch {_build_info.TORCH_VERSION}, but {torch.__version__} is "
        "installed. Rebuild it in anypu's source folder: pip install --force-reinstall --no-deps ."
    )

import anypu._C as C  # noqa: E402

__all__ = ["C"]

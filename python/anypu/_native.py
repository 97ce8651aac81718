"""Loads the native library as `C`, after checking that it was compiled for the installed PyTorch."""

import importlib
from typing import Any

from . import _build_info

C: Any


def _release(version: str) -> str:
    # The CPU and CUDA builds of one release share their interface.
    return version.partition("+")[0]


# On first use, not on import: with the overlay on the path, `import torch` comes back here for `C`.
def __getattr__(name: str) -> Any:
    if name != "C":
        raise AttributeError(name)
    import torch

    if (
        _release(torch.__version__) != _release(_build_info.TORCH_VERSION)
        or torch.compiled_with_cxx11_abi() != _build_info.TORCH_CXX11_ABI
    ):
        raise ImportError(
            f"anypu was compiled against PyTorch {_build_info.TORCH_VERSION}, but {torch.__version__} is "
            "installed. Rebuild it in anypu's source folder: pip install --force-reinstall --no-deps ."
        )
    globals()["C"] = importlib.import_module("anypu._C")
    return globals()["C"]

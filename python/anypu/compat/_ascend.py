"""What the helper files do about `torch_npu` when they are imported."""

import functools
import importlib
import importlib.util
import sys

import torch

from .._device import is_available


@functools.cache
def load_torch_npu() -> str | None:
    """Imports `torch_npu`, in case PyTorch has not. Returns the reason if that fails."""
    if "torch_npu" in sys.modules:
        return None
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed, and the program was not started with `anypu run`"
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        return f"importing torch_npu raised {type(error).__name__}: {error}"
    return None


def prepare_npu() -> bool:
    """Whether there is an NPU. If so, keeps its tensors in the ordinary memory formats."""
    load_torch_npu()
    if not is_available("npu"):
        return False
    torch.get_device_module("npu").config.allow_internal_format = False
    return True

"""Tells PyTorch's Python half about the device."""

import atexit
import importlib
import sys
from types import ModuleType

import torch

from anypu._native import C
from anypu.npu._hooks import when_imported
from anypu.npu._patches import apply_patches

# What anypu's interface corresponds to. No toolkit is installed.
CANN_VERSION = "8.5.0"


def register(device_module: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    # So that `from torch.npu.amp import autocast` finds the same module and does not load it again.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch", 1)] = module
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.version.cann = CANN_VERSION  # type: ignore[attr-defined]
    apply_patches()
    when_imported("torch.distributed.tensor", lambda _: importlib.import_module("torch_npu._sharding"))
    atexit.register(_prepare_exit)


def _prepare_exit() -> None:
    # After an uncaught exception, Ctrl-C included, nobody wants the results of what is still queued.
    try:
        C.npu.prepare_exit(not hasattr(sys, "last_value"))
    except KeyboardInterrupt:
        C.npu.prepare_exit(False)

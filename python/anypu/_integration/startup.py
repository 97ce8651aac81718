"""Tells PyTorch's Python half about the device."""

import atexit
import importlib
import os
import sys
from types import ModuleType

import torch

from anypu._native import C
from torch_npu import _logging, version
from torch_npu.npu._format import Format
from torch_npu.profiler import _step_times
from torch_npu.utils.storage import _rebuild_npu_tensor

from .gpu_patches import GPU_PATCHES
from .hooks import when_imported
from .patches import PATCHES, apply_patches


def register(device_module: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    # So that `from torch.npu.amp import autocast` finds the same module and does not load it again.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch", 1)] = module
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.version.cann = version.cann  # type: ignore[attr-defined]
    torch.serialization.add_safe_globals([_rebuild_npu_tensor, Format])
    when_imported("torch._dynamo", lambda _: importlib.import_module("anypu._integration.dynamo").register())
    when_imported(
        "torch._inductor.graph", lambda _: importlib.import_module("anypu._integration.inductor").register()
    )
    apply_patches(PATCHES if C.npu.memory_is_on_host() else PATCHES + GPU_PATCHES)
    when_imported("torch.distributed.tensor", lambda _: importlib.import_module("anypu._integration.dtensor"))
    _logging.configure()
    _step_times.start_if_asked()
    atexit.register(_prepare_exit)


def transfer_if_asked() -> None:
    asked = os.environ.get("TORCH_TRANSFER_TO_NPU", "").strip() or "0"
    if asked not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU must be 0 or 1, not {asked!r}")
    if asked == "1":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")


def _prepare_exit() -> None:
    # After an uncaught exception, Ctrl-C included, nobody wants the results of what is still queued.
    try:
        C.npu.prepare_exit(not hasattr(sys, "last_value"))
    except KeyboardInterrupt:
        C.npu.prepare_exit(False)
    C.npu.settle_autograd_threads()

"""Tells PyTorch's Python half about the device."""

import atexit
import importlib
import multiprocessing.util
import os
import sys
from types import ModuleType

import torch

from anypu._native import C
from torch_npu import _logging
from torch_npu.npu._format import Format
from torch_npu.profiler import _step_times
from torch_npu.utils.storage import _rebuild_npu_tensor

from . import substitutes, vendor_ops
from .compiler_patches import DYNAMO_PATCHES, HOST_INDUCTOR_PATCHES
from .failures import watch_workers
from .gpu_patches import GPU_PATCHES
from .old_release_patches import OLD_RELEASE_PATCHES
from .patches import PATCHES
from .patching import Patch, apply_patches


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"anypu._integration.{name}")


# These use extension points. Those are private, so they are guarded as patches are.
_EXTENSIONS = [
    Patch("torch._dynamo", "", "Dynamo must know the device.", lambda _: _load("dynamo").register()),
    Patch(
        "torch._inductor.graph", "", "Inductor must know the device.", lambda _: _load("inductor").register()
    ),
    Patch(
        "torch.distributed.tensor",
        "",
        "DTensor must know the vendor's operators.",
        lambda _: _load("dtensor"),
    ),
]


_TRITON = Patch(
    "triton",
    "",
    "Triton must know the device, and launch users' kernels on it.",
    lambda triton: triton and _load("interpreter").attach(triton),
)


def register(device_module: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    # So that `from torch.npu.amp import autocast` finds the same module and does not load it again.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch", 1)] = module
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.serialization.add_safe_globals([_rebuild_npu_tensor, Format])
    for_executor = [*HOST_INDUCTOR_PATCHES, _TRITON] if C.npu.memory_is_on_host() else GPU_PATCHES
    apply_patches(_EXTENSIONS + PATCHES + OLD_RELEASE_PATCHES + DYNAMO_PATCHES + for_executor)
    vendor_ops.allow_host_tensors_in_traces()
    substitutes.offer()
    _logging.configure()
    _step_times.start_if_asked()
    atexit.register(_prepare_exit)
    # After that, so that their own functions for the exit run first.
    if C.npu.is_dry_run() or C.npu.most_steps():
        _load("steps").count_steps()
    if C.npu.is_dry_run():
        _load("dry_run").start()
    watch_workers()
    multiprocessing.util.register_after_fork(watch_workers, watch_workers)


def transfer_if_asked() -> None:
    asked = os.environ.get("TORCH_TRANSFER_TO_NPU", "").strip() or "0"
    if asked not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU must be 0 or 1, not {asked!r}")
    if asked == "1":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")


def _prepare_exit() -> None:
    # After an uncaught exception, Ctrl-C included, nobody wants the results of what is still queued.
    C.npu.stop_polling()
    try:
        C.npu.prepare_exit(not hasattr(sys, "last_value"))
    except KeyboardInterrupt:
        C.npu.prepare_exit(False)
    C.npu.settle_autograd_threads()

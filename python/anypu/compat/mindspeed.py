"""Replaces MindSpeed-MM's device utilities."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

import anypu
from anypu import create_event, create_stream, empty_cache, synchronize
from anypu import current_stream as get_current_stream
from anypu import device_name as get_device_name
from anypu import device_type as get_device_type
from anypu import reset_peak_memory as reset_peak_memory_stats
from anypu import use_stream as switch_to_specified_stream

from ._ascend import prepare_npu

__all__ = [
    "IS_CUDA_AVAILABLE",
    "IS_NPU_AVAILABLE",
    "accelerator_getattr",
    "create_event",
    "create_stream",
    "empty_cache",
    "get_current_stream",
    "get_device_name",
    "get_device_type",
    "get_dist_comm_backend",
    "get_max_memory_allocated",
    "get_max_memory_reserved",
    "get_memory_allocated",
    "get_memory_reserved",
    "get_torch_device",
    "reset_peak_memory_stats",
    "set_accelerator_compatible",
    "set_allow_hf32",
    "switch_to_specified_stream",
    "synchronize",
]

IS_NPU_AVAILABLE = prepare_npu()
IS_CUDA_AVAILABLE = anypu.is_available("cuda")


def get_torch_device() -> Any:
    """The device's module, such as `torch.npu`."""
    return torch.get_device_module(anypu.device_type())


def get_memory_reserved() -> int | None:
    return anypu.memory().reserved


def get_max_memory_reserved() -> int | None:
    return anypu.memory().peak_reserved


def get_memory_allocated() -> int | None:
    return anypu.memory().allocated


def get_max_memory_allocated() -> int | None:
    return anypu.memory().peak_allocated


def set_allow_hf32(allow_hf32: bool | None = None) -> None:
    """Allows or forbids reduced precision in float32 convolutions."""
    anypu.set_precision(fast_conv=allow_hf32)


def get_dist_comm_backend(cpu: bool = False) -> str:
    return anypu.dist.backend(with_cpu=cpu)


def accelerator_getattr(module: ModuleType, fallback_module: Any) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that takes missing names from `fallback_module` and keeps them."""

    def look_up(name: str) -> Any:
        # Special names describe the module itself, and falling back to itself would never end.
        special = name.startswith("__") and name.endswith("__")
        if special or fallback_module is module or not hasattr(fallback_module, name):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        value = getattr(fallback_module, name)
        setattr(module, name, value)
        return value

    return look_up


def set_accelerator_compatible(fallback_module: Any = None) -> None:
    """Takes the names that `torch.accelerator` lacks from a module, by default the current device's."""
    fallback = get_torch_device() if fallback_module is None else fallback_module
    vars(torch.accelerator)["__getattr__"] = accelerator_getattr(torch.accelerator, fallback)

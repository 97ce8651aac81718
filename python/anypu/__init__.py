"""Write PyTorch code once for any accelerator."""

# First, because importing PyTorch may autoload a back end that imports this package's modules.
import torch as _torch  # noqa: F401

from . import _backends, dist, hifloat8, npu
from ._build_info import VERSION as __version__
from ._check_matmul import MatmulCheck, check_matmul
from ._device import (
    DeviceProperties,
    Memory,
    Precision,
    device,
    device_count,
    device_index,
    device_name,
    device_properties,
    device_type,
    empty_cache,
    is_available,
    manual_seed,
    memory,
    parse_device,
    precision,
    reset_peak_memory,
    rng_state,
    set_device,
    set_precision,
    set_rng_state,
    synchronize,
)
from ._gradient_monitor import GradientMonitor
from ._hifloat8_tensor import HiFloat8Tensor
from ._streams import create_event, create_stream, current_stream, use_stream

__all__ = [
    "DeviceProperties",
    "GradientMonitor",
    "HiFloat8Tensor",
    "MatmulCheck",
    "Memory",
    "Precision",
    "__version__",
    "check_matmul",
    "create_event",
    "create_stream",
    "current_stream",
    "device",
    "device_count",
    "device_index",
    "device_name",
    "device_properties",
    "device_type",
    "dist",
    "empty_cache",
    "hifloat8",
    "is_available",
    "manual_seed",
    "memory",
    "npu",
    "parse_device",
    "precision",
    "reset_peak_memory",
    "rng_state",
    "set_device",
    "set_precision",
    "set_rng_state",
    "synchronize",
    "use_stream",
]

_backends.reserve()

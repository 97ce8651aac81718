"""`torch.npu`: the device module."""

import importlib
from types import ModuleType
from typing import Any

from . import (
    _card,
    _device,
    _graph_debugging,
    _legacy_types,
    _runtime,
    _static_kernels,
    aclnn,
    amp,
    backends,
    graphs,
    memory,
    random,
    streams,
    utils,
)
from ._card import (
    clear_npu_overflow_flag,
    empty_virt_addr_cache,
    get_device_limit,
    get_stream_limit,
    ipc_collect,
    reset_stream_limit,
    set_device_limit,
    set_stream_limit,
    super_kernel_scope_begin,
    super_kernel_scope_end,
)
from ._debug import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
    get_sync_debug_mode,
    set_sync_debug_mode,
)
from ._device import (
    current_device,
    device,
    device_count,
    device_of,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from ._flags import (
    CubeMathType,
    are_compatible_impl_enabled,
    config,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_deterministic_level,
    set_mm_bmm_format_nd,
    set_op_timeout_ms,
    set_option,
    use_compatible_impl,
)
from ._mstx import mstx
from ._npugraph_handlers import NpuGraphOpHandler, register_npu_graph_handler
from ._properties import (
    can_device_access_peer,
    current_blas_handle,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    is_bf16_supported,
)
from .amp.autocast_mode import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from .backends import *  # noqa: F403
from .graphs import *  # noqa: F403
from .memory import *  # noqa: F403
from .random import *  # noqa: F403
from .streams import (
    Event,
    ExternalStream,
    Stream,
    StreamContext,
    SyncLaunchStream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

__all__ = [
    "CubeMathType",
    "Event",
    "ExternalStream",
    "NpuGraphOpHandler",
    "Stream",
    "StreamContext",
    "SyncLaunchStream",
    "aclnn",
    "amp",
    "are_compatible_impl_enabled",
    "can_device_access_peer",
    "clear_npu_overflow_flag",
    "config",
    "conv",
    "current_blas_handle",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "disable_deterministic_with_backward",
    "empty_virt_addr_cache",
    "enable_deterministic_with_backward",
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "get_device_capability",
    "get_device_limit",
    "get_device_name",
    "get_device_properties",
    "get_mm_bmm_format_nd",
    "get_soc_version",
    "get_stream_limit",
    "get_sync_debug_mode",
    "init",
    "ipc_collect",
    "is_autocast_enabled",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "is_jit_compile_false",
    "matmul",
    "mstx",
    "npurt",
    "register_npu_graph_handler",
    "reset_stream_limit",
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_compile_mode",
    "set_deterministic_level",
    "set_device",
    "set_device_limit",
    "set_mm_bmm_format_nd",
    "set_op_timeout_ms",
    "set_option",
    "set_stream",
    "set_stream_limit",
    "set_sync_debug_mode",
    "stream",
    "super_kernel_scope_begin",
    "super_kernel_scope_end",
    "synchronize",
    "use_compatible_impl",
    "utils",
]
__all__ += backends.__all__
__all__ += memory.__all__
__all__ += random.__all__
__all__ += graphs.__all__
__all__ += [*_card.UNSUPPORTED, *_legacy_types.TYPES]
globals().update(_card.UNSUPPORTED | _legacy_types.TYPES)

# PyTorch and frameworks look these up by name.
_lazy_init = init
_lazy_call = _device.lazy_call
_is_in_bad_fork = _device.is_in_bad_fork
_exchange_device = _maybe_exchange_device = _device.exchange_device
_get_device_index = utils._get_device_index
_aclnn_reselect_static_kernel = _static_kernels.reselect
_aclnn_reselect_static_kernel_with_path = _static_kernels.reselect_with_path
_sleep = streams.sleep
_launch_host_func = streams.launch_host_function
_subscribe_report = _unsubscribe_report = streams.change_report_thread
_graph_debugging.define_operators()


def npurt() -> ModuleType:
    """A few functions of the card's runtime."""
    init()
    return _runtime


def __getattr__(name: str) -> Any:
    if name == "_initialized":
        return is_initialized()
    if name == "default_generators":
        return random._all_generators()
    if name == "npugraph_ex":
        return importlib.import_module("torch_npu.npu.npugraph_ex")
    raise AttributeError(f"anypu's torch.npu has no attribute {name!r}")

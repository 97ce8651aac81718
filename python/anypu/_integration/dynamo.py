"""What Dynamo needs to know of the device, and the vendor's names for compilers."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

from anypu._native import C
from torch_npu import npu

from . import triton as _triton
from .npugraphs import compile_for_replay


class NpuInterface(DeviceInterface):
    device = npu.device
    Event = npu.Event
    Stream = npu.Stream

    class Worker:
        set_device = staticmethod(npu.set_device)
        current_device = staticmethod(npu.current_device)
        get_device_properties = staticmethod(npu.get_device_properties)

    current_device = staticmethod(npu.current_device)
    set_device = staticmethod(npu.set_device)
    exchange_device = maybe_exchange_device = staticmethod(npu._exchange_device)
    device_count = staticmethod(npu.device_count)
    is_available = staticmethod(npu.is_available)
    stream = staticmethod(npu.stream)
    current_stream = staticmethod(npu.current_stream)
    set_stream = staticmethod(npu.set_stream)
    synchronize = staticmethod(npu.synchronize)
    memory_allocated = staticmethod(npu.memory.memory_allocated)

    @staticmethod
    def get_compute_capability(device: torch.types.Device = None) -> str:
        return npu.get_device_name(device)

    @staticmethod
    def _set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
        npu.set_stream(npu.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type))

    @staticmethod
    def get_raw_stream(device_idx: int) -> int:
        return npu.current_stream(device_idx).npu_stream

    @staticmethod
    def is_bf16_supported(including_emulation: bool = False) -> bool:
        return npu.is_bf16_supported()


class _GpuInterface(NpuInterface):
    """Inductor asks about the hardware that its kernels will run on."""

    get_device_properties = staticmethod(_triton.properties)

    @staticmethod
    def get_compute_capability(device: torch.types.Device = None) -> Any:
        return _triton.properties(device).capability


def _compile_for_torchair(module: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Callable[..., Any]:
    """Huawei's graph engine is absent, so the traced graph runs eagerly, as in a vendor build without it."""
    return module.forward


def register() -> None:
    for name in ("npu", *(f"npu:{index}" for index in range(32))):
        register_interface_for_device(name, NpuInterface if C.npu.memory_is_on_host() else _GpuInterface)
    torch._dynamo.register_backend(_compile_for_torchair, "npu")
    torch._dynamo.register_backend(compile_for_replay, "npugraphs")
    torch._dynamo.register_backend(compile_for_replay, "npugraph_ex")

    constants = npu.current_device, npu.is_available, npu.device_count, npu.is_bf16_supported
    for constant in (*constants, npu.get_device_properties):
        torch.compiler.assume_constant_result(constant)

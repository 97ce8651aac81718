"""What Dynamo needs to know of the device, and the vendor's names for compilers."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

from anypu._native import C
from torch_npu import npu

from . import triton as _triton

_log = logging.getLogger("torch_npu.aclgraph")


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


def _replayed(module: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
    """Captures the module for each set of input sizes. Outputs are copied out, safe from later calls."""
    from torch._functorch.aot_autograd import make_boxed_func

    captures: dict[object, tuple[npu.graphs.NPUGraph, list[Any], Any] | None] = {}

    def capture(inputs: tuple[Any, ...]) -> tuple[npu.graphs.NPUGraph, list[Any], Any] | None:
        if not all(value.device.type == "npu" for value in inputs if isinstance(value, torch.Tensor)):
            _log.warning("skipping npugraphs: an input is not on the device")
            return None
        graph, statics = npu.graphs.NPUGraph(), [_copy(value) for value in inputs]
        try:
            with npu.graphs.graph(graph):
                outputs = module(*statics)
        except RuntimeError as error:
            _log.warning("skipping npugraphs: %s", error)
            return None
        if not all(value.device.type == "npu" for value in outputs if isinstance(value, torch.Tensor)):
            _log.warning("skipping npugraphs: an output is not on the device")
            return None
        return graph, statics, outputs

    def run(*inputs: Any) -> Any:
        key = tuple(
            (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value for value in inputs
        )
        if key not in captures:
            captures[key] = capture(inputs)
        if (captured := captures[key]) is None:
            return module(*inputs)
        graph, statics, outputs = captured
        for static, value in zip(statics, inputs, strict=True):
            if isinstance(value, torch.Tensor):
                _span(static).copy_(_span(value))
        graph.replay()
        return [_copy(value) for value in outputs]

    return make_boxed_func(run)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from its first element to its last, which unlike an expanded tensor can be written."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length if tensor.numel() else 0,), (1,))


def _copy(value: Any) -> Any:
    return (
        _span(value).clone().as_strided(value.shape, value.stride())
        if isinstance(value, torch.Tensor)
        else value
    )


def _compile_for_replay(module: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=_replayed, keep_inference_input_mutations=False)(module, inputs)


def _compile_for_torchair(module: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Callable[..., Any]:
    """Huawei's graph engine is absent, so the traced graph runs eagerly, as in a vendor build without it."""
    return module.forward


def register() -> None:
    for name in ("npu", *(f"npu:{index}" for index in range(32))):
        register_interface_for_device(name, NpuInterface if C.npu.memory_is_on_host() else _GpuInterface)
    torch._dynamo.register_backend(_compile_for_torchair, "npu")
    torch._dynamo.register_backend(_compile_for_replay, "npugraphs")
    torch._dynamo.register_backend(_compile_for_replay, "npugraph_ex")

    rules, variables = torch._dynamo.trace_rules, torch._dynamo.variables
    for constant in (npu.current_device, npu.is_available, npu.device_count, npu.is_bf16_supported):
        torch.compiler.assume_constant_result(constant)
    torch.compiler.assume_constant_result(npu.get_device_properties)
    rules.torch_name_rule_map.append({"torch_npu.npu.streams.stream": variables.TorchInGraphFunctionVariable})
    rules.clear_lru_cache()
    variables.UserDefinedClassVariable._in_graph_classes().update({npu.Event, npu.Stream})

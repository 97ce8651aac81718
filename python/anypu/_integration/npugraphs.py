"""The `npugraphs` back end of torch.compile."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch

from anypu._native import C
from torch_npu.npu import _static_kernels, graphs

_log = logging.getLogger("torch_npu.aclgraph")
# The graph, and its inputs and outputs.
_Capture = tuple[graphs.NPUGraph, list[Any], Any]


def _devices_of(module: torch.fx.GraphModule) -> set[torch.device]:
    """Of the tensors that are used. An unused one may lie anywhere, as attention's seeds do."""
    values = [node.meta.get("val") for node in module.graph.nodes if node.users]
    return {value.device for value in values if isinstance(value, torch.Tensor)}


def _capture(module: torch.fx.GraphModule, inputs: tuple[Any, ...], device: torch.device) -> _Capture | None:
    graph, statics = graphs.NPUGraph(), [_copy(value) for value in inputs]
    with contextlib.ExitStack() as stack:
        # Outside the handler, since it waits for earlier work and raises that work's errors.
        stack.enter_context(graphs._capture_on(device, graph))
        try:
            with stack.pop_all():
                return graph, statics, module(*statics)
        except C.npu.DeviceFailure:
            raise
        except RuntimeError as error:
            _log.warning("skipping npugraphs: %s", error)
            return None


def _replayed(module: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
    """Captures the module for each set of input sizes. Outputs are copied out, safe from later calls."""
    from torch._functorch.aot_autograd import make_boxed_func

    devices = _devices_of(module)
    if [device.type for device in devices] != ["npu"]:
        _log.warning("skipping npugraphs: it needs one npu device, and has %s", sorted(map(str, devices)))
        return make_boxed_func(module.forward)
    [device] = devices
    captures: dict[object, _Capture | None] = {}

    def run(*inputs: Any) -> Any:
        key = tuple(
            (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value for value in inputs
        )
        if key not in captures:
            _static_kernels.make_folder_if_asked()
            captures[key] = _capture(module, inputs, device)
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


def compile_for_replay(module: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=_replayed, keep_inference_input_mutations=False)(module, inputs)

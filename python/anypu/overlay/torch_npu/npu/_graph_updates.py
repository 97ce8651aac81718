"""Giving a captured call new arguments, such as the lengths that attention takes from the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from . import streams

# The overloads that `auto_dispatch_capture` marks, and the positional argument that an update may replace.
_UPDATABLE = {
    "npu_fused_infer_attention_score.out": None,
    "npu_fused_infer_attention_score_v2.out": None,
    "_npu_paged_attention.default": "context_lens",
    "npu_multi_head_latent_attention.out": "context_lens",
}
_CAPTURED_AS_OUT = {"npu_fused_infer_attention_score.default", "npu_fused_infer_attention_score_v2.default"}


class ExternalEvent:
    """A flag between streams. It may be waited for before it is recorded, also by a graph."""

    def __init__(self) -> None:
        self._event = C.npu.ExternalEvent()

    def record(self, stream: torch.Stream | None = None) -> None:
        self._event.record(streams.current_stream() if stream is None else stream)

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Holds the stream until the flag is set, and clears it."""
        self._event.wait(streams.current_stream() if stream is None else stream)

    def reset(self, stream: torch.Stream | None = None) -> None:
        """As with a card's current toolkit it does nothing, since the wait has cleared the flag."""


def graph_task_group_begin(stream: torch.Stream) -> None:
    C.npu.begin_task_group(stream)


def graph_task_group_end(stream: torch.Stream) -> Any:
    """Returns the handle of what the stream has captured since `graph_task_group_begin`."""
    return C.npu.end_task_group(stream)


def graph_task_update_begin(stream: torch.Stream, handle: Any) -> None:
    """Until `graph_task_update_end`, calls on the stream do not run. They replace the group's."""
    C.npu.begin_task_update(stream, handle)


def graph_task_update_end(stream: torch.Stream) -> None:
    C.npu.end_task_update(stream)


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    return C.npu.weak_alias_of(tensor) if tensor.device.type == "npu" else tensor.clone()


def _with_outputs(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An update must write where the capture did, so the call becomes its `.out` form."""
    name = operator.overloadpacket.__name__
    workspace = getattr(torch.ops.npu, f"_{name}_get_max_workspace")(*args, **kwargs)
    allocate = getattr(torch.ops.npu, f"_{name}_infer_output").default
    known = {each.name: kwargs[each.name] for each in allocate._schema.arguments if each.name in kwargs}
    outputs = list(allocate(args[0], args[2], **known))
    return operator.overloadpacket.out, kwargs | {"workspace": workspace, "out": outputs}


@dataclass
class _MarkedCall:
    operator: Any
    arguments: dict[str, Any]
    replaceable: set[str | None]
    group: Any
    event: ExternalEvent


class AutomaticGroups(TorchDispatchMode):
    """Makes a task group of each attention call of a capture, behind a wait for its update."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_MarkedCall] = []
        self._update_stream = streams.Stream()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _CAPTURED_AS_OUT:
            func, kwargs = _with_outputs(func, args, kwargs)
        if func.__name__ not in _UPDATABLE:
            return func(*args, **kwargs)
        stream, event = streams.current_stream(), ExternalEvent()
        event.wait(stream)
        graph_task_group_begin(stream)
        result = func(*args, **kwargs)
        group = graph_task_group_end(stream)
        named = {each.name: value for each, value in zip(func._schema.arguments, args, strict=False)}
        arguments = tree_map_only(torch.Tensor, _unowned, named | kwargs)
        self._calls.append(_MarkedCall(func, arguments, {*kwargs, _UPDATABLE[func.__name__]}, group, event))
        return result

    def update(self, changes: Sequence[Mapping[str, Any]]) -> None:
        if len(changes) not in (1, len(self._calls)):
            message = f"The graph has {len(self._calls)} operators to update, and cpu_update_input has "
            raise RuntimeError(f"{message}{len(changes)} elements" + pta_error(ErrCode.PARAM))
        each = [changes[0]] * len(self._calls) if len(changes) == 1 else changes
        with streams.stream(self._update_stream):
            for call, change in zip(self._calls, each, strict=True):
                arguments = call.arguments | {key: change[key] for key in change if key in call.replaceable}
                graph_task_update_begin(self._update_stream, call.group)
                try:
                    call.operator(**arguments)
                except BaseException:
                    C.npu.drop_task_update(self._update_stream)
                    raise
                graph_task_update_end(self._update_stream)
                call.arguments = arguments
                call.event.record(self._update_stream)

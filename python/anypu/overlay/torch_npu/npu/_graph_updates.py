"""Giving a captured call new arguments, such as the lengths that attention takes from the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from . import streams
from ._npugraph_handlers import _NPU_GRAPH_OP_HANDLERS, NpuGraphOpHandler, kept_for_updates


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


@dataclass
class _MarkedCall:
    """Handlers know the first three by these names."""

    op_cache_entry: Any
    args: list[Any]
    kwargs: dict[str, Any]
    handler: type[NpuGraphOpHandler]
    group: Any
    event: ExternalEvent

    def changed(self, change: Mapping[str, Any]) -> "_MarkedCall":
        kwargs = {key: change.get(key, value) for key, value in self.kwargs.items()}
        call = replace(self, args=list(self.args), kwargs=kwargs)
        self.handler.update_args(call, change)
        return call


class AutomaticGroups(TorchDispatchMode):
    """Makes a task group of each call of a capture that has a handler, behind a wait for its update."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_MarkedCall] = []
        self._update_stream = streams.Stream()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _NPU_GRAPH_OP_HANDLERS.get(func.__name__)
        if handler is None or not getattr(handler, "should_handle", lambda *_: True)(func, args, kwargs):
            return func(*args, **kwargs)
        func, args, kwargs = handler.prepare_capture(func, args, kwargs)
        stream, event = streams.current_stream(), ExternalEvent()
        event.wait(stream)
        graph_task_group_begin(stream)
        result = func(*args, **kwargs)
        group = graph_task_group_end(stream)
        tensors = [each.name for each in func._schema.arguments if "Tensor" in str(each.type)]
        kept = {key: handler.record_wrap_kwarg(key, value, tensors) for key, value in kwargs.items()}
        updater = _NPU_GRAPH_OP_HANDLERS.get(func.__name__, handler)
        self._calls.append(_MarkedCall(func, kept_for_updates(list(args)), kept, updater, group, event))
        return handler.postprocess_result(result, kwargs)

    def update(self, changes: Sequence[Mapping[str, Any]]) -> None:
        if len(changes) not in (1, len(self._calls)):
            message = f"The graph has {len(self._calls)} operators to update, and cpu_update_input has "
            raise RuntimeError(f"{message}{len(changes)} elements" + pta_error(ErrCode.PARAM))
        each = [changes[0]] * len(self._calls) if len(changes) == 1 else changes
        with streams.stream(self._update_stream):
            for index, change in enumerate(each):
                call = self._calls[index].changed(change)
                graph_task_update_begin(self._update_stream, call.group)
                try:
                    call.op_cache_entry(*call.args, **call.kwargs)
                except BaseException:
                    C.npu.drop_task_update(self._update_stream)
                    raise
                graph_task_update_end(self._update_stream)
                self._calls[index] = call
                call.event.record(self._update_stream)

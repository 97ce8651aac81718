"""Recording a sequence of launches once, and replaying it with one call."""

import gc
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from . import streams
from ._device import current_device, synchronize
from ._graph_updates import (
    AutomaticGroups,
    ExternalEvent,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from ._settings import check_super_kernel_options
from .memory import empty_cache

__all__ = [
    "ExternalEvent",
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
]

PoolHandle = tuple[int, int]
_CAPTURE_MODES = ("global", "thread_local", "relaxed")
# Graphs can share a pool's memory only if they were captured on one stream.
_capture_streams: dict[int, streams.Stream] = {}
_capturing: "weakref.WeakValueDictionary[torch.Stream, NPUGraph]" = weakref.WeakValueDictionary()


def _capture_stream(device: int) -> streams.Stream:
    if device not in _capture_streams:
        _capture_streams[device] = streams.Stream(device)
    return _capture_streams[device]


def graph_pool_handle() -> PoolHandle:
    return C.npu.new_pool_id()


def is_current_stream_capturing() -> bool:
    return C.npu.is_capturing()


class NPUGraph:
    def __init__(self) -> None:
        self._graph = C.npu.Graph()
        self._may_be_empty = False
        self._automatic_groups: AutomaticGroups | None = None

    def capture_begin(self, pool: PoolHandle | None = None, capture_error_mode: str = "global") -> None:
        """Records the current stream. In every mode, a wait for a captured stream raises."""
        if capture_error_mode not in _CAPTURE_MODES:
            message = (
                f"capture_error_mode must be global, thread_local or relaxed, not {capture_error_mode!r}"
            )
            raise RuntimeError(message + pta_error(ErrCode.PARAM))
        self._graph.begin(pool or (0, 0), _CAPTURE_MODES.index(capture_error_mode))
        _capturing[streams.current_stream()] = self

    def capture_end(self) -> None:
        self._graph.end()
        del _capturing[streams.current_stream()]
        if not self._may_be_empty and not self._graph.launches() and sys.exc_info()[0] is None:
            message = (
                "The npu graph is empty. Work on another device or stream runs at once, and is not captured."
            )
            warnings.warn(message, stacklevel=2)

    def begin_capture_to_if_node(self, scalar_npu_pred_tensor: torch.Tensor) -> None:
        """A replay runs what is captured from here to the node's end only if the tensor is true by then."""
        self._graph.begin_if(scalar_npu_pred_tensor)

    def end_capture_to_conditional_node(self) -> None:
        self._graph.end_if()

    @staticmethod
    def get_currently_capturing_graph() -> "NPUGraph":
        """The graph whose capture began on the current stream."""
        graph = _capturing.get(streams.current_stream())
        if graph is None or not is_current_stream_capturing():
            message = "The current stream is not being captured, or is in a torch.accelerator.Graph capture"
            raise RuntimeError(message + pta_error(ErrCode.VALUE))
        return graph

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A capture follows every generator that it draws from, so this only checks its argument."""
        if generator.device.type != "npu":
            raise RuntimeError(
                f"Expected an npu generator, not one of {generator.device}" + pta_error(ErrCode.PARAM)
            )

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()

    def pool(self) -> PoolHandle:
        return self._graph.pool()

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Writes the recorded operators, a line each."""
        self._graph.dump(os.fspath(debug_path))

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """New keywords for each attention call, or for all of them. Each replay waits for one update."""
        if self._automatic_groups is None:
            message = "Only a graph that was captured with auto_dispatch_capture=True supports update"
            raise RuntimeError(message + pta_error(ErrCode.PARAM))
        self._automatic_groups.update(cpu_update_input)

    def super_kernel_optimize(self, optimize_options: object = None, debug_options: object = None) -> None:
        """A fusion hint. It is checked and stored, and has no effect."""
        check_super_kernel_options(optimize_options, debug_options)
        self._super_kernel_options = optimize_options, debug_options


class graph:
    """Captures the block into the graph."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolHandle | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self._marks_attention = auto_dispatch_capture
        self.capture_stream = _capture_stream(current_device()) if stream is None else stream
        self.npu_graph = npu_graph
        self._options = pool, capture_error_mode
        self._selection = streams.stream(self.capture_stream)

    def __enter__(self) -> None:
        synchronize(self.capture_stream.device)
        if os.environ.get("TORCH_NPUGRAPH_GC") == "1":
            gc.collect()
        empty_cache()
        self._selection.__enter__()
        try:
            self.npu_graph.capture_begin(*self._options)
        except BaseException:
            self._selection.__exit__()
            raise
        self.npu_graph._automatic_groups = AutomaticGroups().__enter__() if self._marks_attention else None

    def __exit__(self, *_: object) -> None:
        try:
            if self.npu_graph._automatic_groups is not None:
                self.npu_graph._automatic_groups.__exit__(None, None, None)
            self.npu_graph.capture_end()
        finally:
            self._selection.__exit__()


def _capture_on(device: torch.device, npu_graph: NPUGraph, pool: PoolHandle | None = None) -> graph:
    """For work that is known to be on that device. It may be none, as in a function of views."""
    npu_graph._may_be_empty = True
    return graph(npu_graph, pool, _capture_stream(device.index))


def _only_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.device.type == "npu"}
    if len(devices) > 1:
        message = f"A graphed callable must stay on one device, but uses {sorted(map(str, devices))}"
        raise RuntimeError(message + pta_error(ErrCode.PARAM))
    return devices.pop() if devices else torch.device("npu", current_device())


class _Graphed:
    """One callable's forward and backward graphs, and the tensors that they read and write."""

    def __init__(self, function: Callable[..., Any], samples: tuple[Any, ...], allow_unused: bool) -> None:
        self.function = function
        self.samples = samples
        self.allow_unused = allow_unused
        self.parameters = tuple(function.parameters()) if isinstance(function, torch.nn.Module) else ()
        self.inputs = (*tree_leaves(samples), *self.parameters)
        if not all(isinstance(leaf, torch.Tensor) for leaf in self.inputs):
            raise TypeError("sample_args may hold only tensors" + pta_error(ErrCode.TYPE))
        self.device = _only_device(self.inputs)
        self.forward_graph, self.backward_graph = NPUGraph(), NPUGraph()

    def run_forward(self) -> None:
        self.outputs, self.structure = tree_flatten(self.function(*self.samples))
        self.device = _only_device([*self.inputs, *self.outputs])

    def make_output_grads(self) -> None:
        self.output_grads = [torch.zeros_like(out) if out.requires_grad else None for out in self.outputs]

    def run_backward(self) -> None:
        roots = [out for out in self.outputs if out.requires_grad]
        leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
        seeds = [grad for grad in self.output_grads if grad is not None]
        grads = iter(
            torch.autograd.grad(roots, leaves, seeds, allow_unused=self.allow_unused) if roots else ()
        )
        self.input_grads = [next(grads, None) if tensor.requires_grad else None for tensor in self.inputs]
        # Otherwise the parameters' autograd nodes would live on, tied to this stream.
        self.outputs = [out.detach() for out in self.outputs]

    def __call__(self, *arguments: Any) -> Any:
        return tree_unflatten(_Replay.apply(self, *tree_leaves(arguments), *self.parameters), self.structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graphed = graphed
        _fill(graphed.inputs, inputs)
        graphed.forward_graph.replay()
        return tuple(out.detach() for out in graphed.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _fill(ctx.graphed.output_grads, grads)
        ctx.graphed.backward_graph.replay()
        # Copies, since autograd may keep a gradient as .grad, and the next replay would overwrite it.
        return None, *(None if grad is None else grad.clone() for grad in ctx.graphed.input_grads)


def _fill(statics: Sequence[torch.Tensor | None], values: Sequence[torch.Tensor]) -> None:
    for static, value in zip(statics, values, strict=True):
        if static is not None and static.data_ptr() != value.data_ptr():
            static.copy_(value)


def _replace_forward(module: torch.nn.Module, graphed: _Graphed) -> torch.nn.Module:
    eager, captured_in_training = module.forward, module.training
    module.forward = lambda *args: (graphed if module.training == captured_in_training else eager)(*args)
    return module


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: PoolHandle | None = None,
) -> Any:
    """Returns versions of the callables whose forward and backward each replay a graph.

    Give several as a tuple, in the order in which they run, with a tuple of arguments for each.
    """
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables needs autocast's cache_enabled=False" + pta_error(ErrCode.PARAM)
        )
    several = isinstance(callables, tuple)
    pairs = zip(callables, sample_args, strict=True) if several else [(callables, sample_args)]
    everything = [_Graphed(function, samples, allow_unused_input) for function, samples in pairs]
    for graphed in everything:
        for _ in range(num_warmup_iters):
            graphed.run_forward()
            graphed.make_output_grads()
            graphed.run_backward()

    # They share memory, so they are captured in the order in which they will be replayed.
    pool = pool or graph_pool_handle()
    for graphed in everything:
        with _capture_on(graphed.device, graphed.forward_graph, pool):
            graphed.run_forward()
    for graphed in reversed(everything):
        graphed.make_output_grads()
        with _capture_on(graphed.device, graphed.backward_graph, pool):
            graphed.run_backward()

    results = tuple(
        _replace_forward(each.function, each) if isinstance(each.function, torch.nn.Module) else each
        for each in everything
    )
    return results if several else results[0]

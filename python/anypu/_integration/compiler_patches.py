"""The changes to Dynamo and Inductor that no extension point allows."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .patching import Patch
from .recomputed_draws import REPEAT_DRAWS


def _trace_stream_blocks(dynamo: ModuleType) -> None:
    rule = {"torch_npu.npu.streams.stream": dynamo.variables.TorchInGraphFunctionVariable}
    dynamo.trace_rules.torch_name_rule_map.append(rule)
    dynamo.trace_rules.clear_lru_cache()


def _trace_stream_classes(dynamo: ModuleType) -> None:
    from torch_npu.npu import Event, Stream

    dynamo.variables.UserDefinedClassVariable._in_graph_classes().update({Event, Stream})


def _add_backend_option(config: ModuleType) -> None:
    config._config.update(importlib.import_module("anypu._integration.inductor_options")._config)


DYNAMO_PATCHES = [
    REPEAT_DRAWS,
    Patch(
        "torch._inductor.config",
        "+npu_backend",
        "The vendor adds an option that chooses among its code generators, which here is a hint.",
        _add_backend_option,
    ),
    Patch(
        "torch._dynamo",
        "trace_rules.torch_name_rule_map",
        "Dynamo follows `with stream(...)` only for the device modules on a fixed list.",
        _trace_stream_blocks,
    ),
    Patch(
        "torch._dynamo",
        "variables.UserDefinedClassVariable._in_graph_classes",
        "Dynamo makes streams and events inside a graph only for the classes on a fixed list.",
        _trace_stream_classes,
    ),
]


def _trace_triton_kernels(builder: ModuleType) -> None:
    from unittest import mock

    original = builder.VariableBuilder._wrap

    def wrap(self: Any, value: Any) -> Any:
        # Inductor would compile the kernel, so for it the graph breaks at the launch.
        is_kernel = type(value).__module__.startswith("triton.runtime.")
        if not is_kernel or getattr(self.tx.output.compiler_fn, "_compiler_name", "") == "inductor":
            return original(self, value)
        with mock.patch("torch.utils._triton.has_triton", lambda: True):
            return original(self, value)

    builder.VariableBuilder._wrap = wrap


def _schedule_like_the_cpu(scheduler: ModuleType) -> None:
    is_cpu = scheduler.BaseSchedulerNode.is_cpu
    scheduler.BaseSchedulerNode.is_cpu = lambda node: (
        is_cpu(node) or getattr(node.get_device(), "type", "") == "npu"
    )


def _guard_the_device(scheduler: ModuleType) -> None:
    needs_guard = scheduler.device_need_guard
    vars(scheduler)["device_need_guard"] = lambda device_type: (
        device_type == "npu" or needs_guard(device_type)
    )


def _name_the_language(config: ModuleType) -> None:
    # An assignment would hold for one thread only, so the default changes.
    config._config["cuda_backend"].default = "cpp"


def _count_positions_logically(lowering: ModuleType) -> None:
    from unittest import mock

    original, type_of = lowering._make_reduction_inner, lowering.ir.get_device_type

    @functools.wraps(original)
    def make_reduction(x: Any, *args: Any, **kwargs: Any) -> Any:
        if type_of(x) != "npu":
            return original(x, *args, **kwargs)
        with mock.patch.object(lowering.ir, "get_device_type", lambda _: "cpu"):
            return original(x, *args, **kwargs)

    vars(lowering)["_make_reduction_inner"] = make_reduction


def _key_the_cache(codecache: ModuleType) -> None:
    original = codecache.FxGraphHashDetails.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        from .inductor import cache_key

        original(self, *args, **kwargs)
        self.anypu = cache_key()

    codecache.FxGraphHashDetails.__init__ = initialize


def _run_eagerly(graph: ModuleType, is_chosen: Callable[[Any], bool]) -> None:
    falls_back = graph.fallback_node_due_to_unsupported_type
    vars(graph)["fallback_node_due_to_unsupported_type"] = lambda node, **options: (
        is_chosen(node) or falls_back(node, **options)
    )


def _sum_halves_eagerly(graph: ModuleType) -> None:
    from .inductor import would_lose_its_shape, would_round_at_each_step

    _run_eagerly(graph, lambda node: would_round_at_each_step(node) or would_lose_its_shape(node))


def _find_positions_eagerly(graph: ModuleType) -> None:
    def searches_all_dimensions(node: Any) -> bool:
        if getattr(node.target, "_opname", "") not in ("argmax", "argmin"):
            return False
        dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return dim is None and node.meta["val"].device.type == "npu"

    _run_eagerly(graph, searches_all_dimensions)


# For the C++ kernels that Inductor generates while the device computes on the CPU.
HOST_INDUCTOR_PATCHES = [
    Patch(
        "torch._dynamo.variables.builder",
        "VariableBuilder._wrap",
        "Dynamo knows a Triton kernel only if one of the devices on a fixed list is available.",
        _trace_triton_kernels,
    ),
    Patch(
        "torch._inductor.scheduler",
        "BaseSchedulerNode.is_cpu",
        "Inductor takes any other device than the CPU for a GPU, and reorders loops that C++ kernels cannot.",
        _schedule_like_the_cpu,
    ),
    Patch(
        "torch._inductor.scheduler",
        "device_need_guard",
        "Inductor allocates on the current device, and selects the tensors' own only for a GPU.",
        _guard_the_device,
    ),
    Patch(
        "torch._inductor.config",
        "cuda_backend",
        "Inductor reads CUDA's language for an unknown device, and leaves C++ variables without dtypes.",
        _name_the_language,
    ),
    Patch(
        "torch._inductor.lowering",
        "_make_reduction_inner",
        "In C++ kernels for any device but the CPU, argmax counts a transposed tensor in memory order.",
        _count_positions_logically,
        since=(2, 13),
    ),
    Patch(
        "torch._inductor.graph",
        "fallback_node_due_to_unsupported_type",
        "In C++ kernels for any device, argmax counts a transposed tensor in memory order.",
        _find_positions_eagerly,
        before=(2, 13),
    ),
    Patch(
        "torch._inductor.codecache",
        "FxGraphHashDetails.__init__",
        "A device has no part in the key of Inductor's cache, so another anypu's code would be reused.",
        _key_the_cache,
        before=(2, 8),
    ),
    Patch(
        "torch._inductor.graph",
        "fallback_node_due_to_unsupported_type",
        "No pass can keep a node from being generated, and a generated scatter rounds at each step.",
        _sum_halves_eagerly,
        before=(2, 10),
    ),
]

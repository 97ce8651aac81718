"""Makes Inductor generate kernels for `npu`, in C++ or on a GPU in Triton, and queues them on the stream."""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch._inductor.async_compile import get_compile_threads
from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.custom_graph_pass import get_hash_for_files

from anypu._native import C
from anypu._torch_compat import KERNEL_CALL_WRITER, register_inductor_backend

from . import triton as _triton

_ENTRY = """
#include <cstring>
template <typename T>
static T from_word(uint64_t word) {{ T value; std::memcpy(&value, &word, 8); return value; }}
extern "C" void anypu_entry(const uint64_t* words) {{ kernel({arguments}); }}
"""


def _with_serial_index_checks(source: str) -> str:
    """An exception that leaves an OpenMP loop aborts, so the loops that check indices get one thread."""
    regions = re.split(r"(?=#pragma omp parallel)", source)
    return "".join(
        re.sub(r"#pragma omp (parallel|for|single|simd).*", "", region)
        if "index out of bounds" in region and re.search(r"#pragma omp (parallel )?for", region)
        else region
        for region in regions
    )


class _CodeCache(CppCodeCache):
    """Precompiles the header that the CPU's kernels do, which is most of a kernel's compile time."""

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str | None:
        return CppPythonBindingsCodeCache._get_uncompiled_header(device)


class Kernel:
    """One generated function. Inductor's own binding would run it on the caller, ahead of the stream."""

    def __init__(self, name: str, argument_types: list[str], source: str, submit: Any) -> None:
        plain = [kind.removeprefix("const ") for kind in argument_types]
        words = [
            kind if "*" in kind else "double" if kind in ("float", "double") else "int64_t" for kind in plain
        ]
        arguments = ", ".join(f"from_word<{kind}>(words[{index}])" for index, kind in enumerate(words))
        self._name = name
        self._written = ["*" in kind and not kind.startswith("const") for kind in argument_types]
        # With one thread, `submit` would compile at once, and wait for the lock that its caller holds.
        submit = submit if get_compile_threads() > 1 else None
        source = _with_serial_index_checks(source) + _ENTRY.format(arguments=arguments)
        self._library = _CodeCache.load_async(source, submit_fn=submit)

    @functools.cached_property
    def _compiled(self) -> Any:
        entry = ctypes.cast(self._library().anypu_entry, ctypes.c_void_p).value
        return C.npu.CompiledKernel.for_host(self._name, entry, self._written)

    def __call__(self, *arguments: object) -> None:
        self._compiled(*arguments)


def kernel_maker(name: str, async_compile: Any) -> Any:
    return functools.partial(Kernel, name, submit=async_compile.submit)


def triton_kernel_maker(async_compile: Any) -> Any:
    return functools.partial(_triton.Kernel, submit=async_compile.submit)


def queued_definition(name: str, definition: str) -> str:
    """Inductor's definition of a kernel, changed to make a kernel that is queued."""
    here = "__import__('anypu._integration.inductor')._integration.inductor"
    for theirs, ours in [
        ("async_compile.cpp_pybinding(", f"{here}.kernel_maker({name!r}, async_compile)("),
        ("async_compile.triton(", f"{here}.triton_kernel_maker(async_compile)("),
    ]:
        if definition.lstrip().startswith(theirs):
            return definition.replace(theirs, ours, 1)
    raise NotImplementedError(
        f"Inductor defines {name} as {definition.lstrip()[:40]!r}..., which anypu cannot queue on a stream"
    )


class _QueuesKernels(PythonWrapperCodegen):
    def define_kernel(self, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> None:
        super().define_kernel(kernel_name, queued_definition(kernel_name, kernel_body), *args, **kwargs)


def _write_kernel_call(wrapper: _QueuesKernels, kernel_name: str, call_args: Any, **options: Any) -> None:
    if options.get("triton", True):
        getattr(PythonWrapperCodegen, KERNEL_CALL_WRITER)(wrapper, kernel_name, call_args, **options)
    else:
        wrapper.writeline(wrapper.wrap_kernel_call(kernel_name, call_args))


setattr(_QueuesKernels, KERNEL_CALL_WRITER, _write_kernel_call)


class _SubgraphWrapper(_QueuesKernels, SubgraphPythonWrapperCodegen):
    pass


class _Wrapper(_QueuesKernels):
    def write_header(self) -> None:
        super().write_header()
        # The generated module asks, so that one from the cache follows the flag too.
        self.header.writeline("torch.npu._static_kernels.make_folder_if_asked()")

    @staticmethod
    def create(is_subgraph: bool, *subgraph: Any, **options: Any) -> PythonWrapperCodegen:
        return _SubgraphWrapper(*subgraph, **options) if is_subgraph else _Wrapper()


class _DeviceOperations(CpuDeviceOpOverrides):
    def set_device(self, device_idx: int) -> str:
        return f"torch.npu.set_device({device_idx})"

    def synchronize(self) -> str:
        return "torch.npu.synchronize()"

    def current_stream(self) -> str:
        return "torch.npu.current_stream()"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.npu.device({device_idx})"


class _CppScheduling(CppScheduling):
    @functools.cached_property
    def _orders_work(self) -> bool:
        """Whether the graph uses another stream, or a call without a device, such as an event's."""
        scheduler: Any = self.scheduler
        streams = getattr(scheduler, "node_to_stream", {}).values()
        return any(streams) or any(node.is_extern() and not node.get_device() for node in scheduler.nodes)

    def ready_to_flush(self) -> bool:
        """Inductor would gather loops into one kernel even across those."""
        return self._orders_work or super().ready_to_flush()


class _TritonScheduling(TritonScheduling):
    # Templates are chosen by timing them on CUDA tensors.
    backend_features = TritonScheduling.backend_features - {common.BackendFeature.TRITON_TEMPLATES}


def _sums_in_place(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "_opname", "").removeprefix("_unsafe_").strip("_")
    if name in ("index_put", "index_put_impl"):
        return bool(node.args[3] if len(node.args) > 3 else node.kwargs.get("accumulate"))
    if name == "scatter":
        return "reduce" in node.kwargs
    return name in ("scatter_add", "scatter_reduce")


def would_round_at_each_step(node: torch.fx.Node) -> bool:
    """As a generated scatter does. See Note [Half precision]."""
    result = node.meta.get("val")
    is_half = isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16)
    return is_half and node.meta["val"].device.type == "npu" and _sums_in_place(node)


def would_lose_its_shape(node: torch.fx.Node) -> bool:
    """Inductor makes `empty` a loop of no steps, and gives that shape to a copy on another device."""
    if getattr(node.target, "_opname", "") not in ("empty", "empty_strided"):
        return False
    values = (each.meta.get("val") for each in node.graph.nodes)
    return any(isinstance(each, torch.Tensor) and each.device != node.meta["val"].device for each in values)


def _mark_fallbacks(gm: torch.fx.GraphModule) -> None:
    for node in gm.graph.nodes:
        if would_lose_its_shape(node) or (C.npu.memory_is_on_host() and would_round_at_each_step(node)):
            node.meta["should_fallback"] = True


def cache_key() -> str:
    """These files shape the generated code, so what another release of them generated is not reused."""
    sources = get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))
    return f"{sources.hex()} {None if C.npu.memory_is_on_host() else _triton.fingerprint()}"


def register() -> None:
    scheduling = _CppScheduling if C.npu.memory_is_on_host() else _TritonScheduling
    # A device's pass is also its one way into the key of Inductor's caches.
    register_inductor_backend("npu", scheduling, _Wrapper, _mark_fallbacks, cache_key)
    common.register_device_op_overrides("npu", _DeviceOperations())

"""Makes Inductor generate its C++ kernels for `npu`, and queues them on the current stream."""

import ctypes
import functools
from typing import Any

from torch._inductor.codecache import CppCodeCache
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen

from anypu._native import C

_ENTRY = """
#include <cstring>
template <typename T>
static T from_word(uint64_t word) {{ T value; std::memcpy(&value, &word, 8); return value; }}
extern "C" void anypu_entry(const uint64_t* words) {{ kernel({arguments}); }}
"""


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
        self._library = CppCodeCache.load_async(source + _ENTRY.format(arguments=arguments), submit_fn=submit)

    @functools.cached_property
    def _compiled(self) -> Any:
        entry = ctypes.cast(self._library().anypu_entry, ctypes.c_void_p).value
        return C.npu.CompiledKernel(self._name, entry, self._written)

    def __call__(self, *arguments: object) -> None:
        self._compiled(*arguments)


def kernel_maker(name: str, async_compile: Any) -> Any:
    return functools.partial(Kernel, name, submit=async_compile.submit)


class _QueuesKernels(PythonWrapperCodegen):
    def define_kernel(self, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> None:
        maker = f"__import__('torch_npu._inductor')._inductor.kernel_maker({kernel_name!r}, async_compile)("
        super().define_kernel(
            kernel_name, kernel_body.replace("async_compile.cpp_pybinding(", maker, 1), *args, **kwargs
        )

    def _generate_kernel_call_helper(self, kernel_name: str, call_args: Any, **_: Any) -> None:
        self.writeline(self.wrap_kernel_call(kernel_name, call_args))


class _SubgraphWrapper(_QueuesKernels, SubgraphPythonWrapperCodegen):
    pass


class _Wrapper(_QueuesKernels):
    @staticmethod
    def create(is_subgraph: bool, *subgraph: Any, **options: Any) -> PythonWrapperCodegen:
        return _SubgraphWrapper(*subgraph, **options) if is_subgraph else _Wrapper()


class _DeviceOperations(CpuDeviceOpOverrides):
    def set_device(self, device_idx: int) -> str:
        return f"torch.npu.set_device({device_idx})"

    def synchronize(self) -> str:
        return "torch.npu.synchronize()"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.npu.device({device_idx})"


def register() -> None:
    common.register_backend_for_device("npu", CppScheduling, _Wrapper)
    common.register_device_op_overrides("npu", _DeviceOperations())

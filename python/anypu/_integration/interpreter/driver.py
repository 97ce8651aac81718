"""The back end that Triton finds, with Triton-Ascend's answers."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton.backends
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.driver import DriverBase

from anypu._native import C
from torch_npu import npu

from ..substitutes import absent
from .functions import StaticAssertionError

_needs_the_compiler = absent("Compiling a Triton kernel for npu", "the card's compiler is absent.")


def _device_properties(device: Any = None) -> dict[str, int]:
    """Like `get_current_target`, it must not start the card: vLLM asks at import, and then forks."""
    chip = C.npu.chip()
    return {"max_shared_mem": 1, "num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


def _try_once(call: Callable[[], object], *, quantiles: Sequence[float], **_: object) -> list[float]:
    """Times here say nothing of a card's, so all configurations tie, and the first that is valid wins."""
    if not npu.is_current_stream_capturing():
        try:
            call()
            npu.current_stream().synchronize()
        except RuntimeError as error:
            if StaticAssertionError.__name__ not in str(error):
                raise
            return [float("inf")] * len(quantiles)
    return [1.0] * len(quantiles)


class _Compiler(BaseBackend):
    """Programs ask it how arguments specialize a kernel, which Triton's base class answers."""

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == "npu"

    def hash(self) -> str:
        return f"anypu-{self.target.arch}"

    parse_options = add_stages = load_dialects = get_module_map = _needs_the_compiler


class NpuDriver(DriverBase):
    utils = SimpleNamespace(get_device_properties=_device_properties)
    get_current_device = staticmethod(npu.current_device)
    set_current_device = staticmethod(npu.set_device)
    map_python_to_cpp_type = _needs_the_compiler

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", npu.get_device_name(0), 0)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", npu.current_device())

    def get_current_stream(self, device: int | None = None) -> int:
        return npu.current_stream(device).npu_stream

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _try_once

    # triton.testing.do_bench asks for these three.
    def get_device_interface(self) -> Any:
        return npu

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1, device="npu")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()


def register() -> None:
    triton.backends.backends["ascend"] = triton.backends.Backend(_Compiler, NpuDriver)

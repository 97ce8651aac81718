"""With `--on cuda`, Inductor's Triton kernels for `npu`: compiled without Triton's driver, and queued."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from anypu._native import C
from torch_npu import npu

_WARP = 32
# Triton gives every kernel two more arguments, for scratch memory that Inductor's kernels do not use.
_NO_SCRATCH = (0, 0)


class GpuProperties(NamedTuple):
    """What Inductor's heuristics read, under CUDA's names."""

    major: int
    minor: int
    multi_processor_count: int
    regs_per_multiprocessor: int
    max_threads_per_multi_processor: int

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


def properties(device: torch.types.Device = None) -> GpuProperties:
    return GpuProperties(*C.npu.gpu_traits(torch._utils._get_device_index(device, optional=True)))


@functools.cache
def is_usable() -> bool:
    has_triton = not C.npu.memory_is_on_host() and importlib.util.find_spec("triton") is not None
    return has_triton and C.npu.gpu_traits(0) is not None and properties(0).major >= 7


def target(capability: int) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", capability, _WARP)


def fingerprint() -> str:
    """Tells the code for these GPUs from that for others, or for the CPU, in Inductor's caches."""
    return repr([C.npu.gpu_traits(index) for index in range(npu.device_count())])


def _as_float32_bits(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"fp32": _as_float32_bits, "fp64": float}


def _compile(tuner: Any, config: Any) -> Any:
    import triton

    meta = tuner.triton_meta
    source = triton.compiler.ASTSource(
        tuner.fn, meta["signature"], meta["constants"] | config.kwargs, meta["configs"][0]
    )
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "debug": tuner.inductor_meta.get("assert_indirect_indexing", True),
        "sanitize_overflow": False,
        "enable_fp_fusion": meta.get("enable_fp_fusion", True),
        "enable_reflect_ftz": not meta.get("disable_ftz", False),
    }
    return triton.compile(source, target=target(tuner.device_props.cc), options=options)


def _make_launcher(tuner: Any, config: Any, binary: Any) -> Callable[..., None]:
    from torch._inductor.runtime.triton_heuristics import GridExpr

    meta, facts = tuner.triton_meta, binary.metadata
    if meta.get("launch_cooperative_grid") or facts.global_scratch_size or facts.num_ctas != 1:
        raise NotImplementedError(f"{facts.name} needs a cooperative launch, which --on cuda does not offer")
    given = [parameter.name for parameter in tuner.fn.params if not parameter.is_constexpr]
    passed = {name: meta["signature"][name] for name in given if meta["signature"][name] != "constexpr"}
    written = [kind.startswith("*") and not name.startswith("in_ptr") for name, kind in passed.items()]
    flags = [False] * 3 + written + [False] * len(_NO_SCRATCH)
    threads = _WARP * facts.num_warps
    kernel = C.npu.CompiledKernel.for_gpu(facts.name, binary.asm["cubin"], threads, facts.shared, flags)

    # Inductor gives the grid as Python expressions of the arguments.
    grid = GridExpr.from_meta(tuner.inductor_meta, config)
    values = [f"{kind}({name})" if kind in _CONVERSIONS else name for name, kind in passed.items()]
    words = [grid.x_grid, grid.y_grid, grid.z_grid, *values, *_NO_SCRATCH]
    parameters = [*given, *tuner.inductor_meta.get("extra_launcher_args", ()), "stream"]
    body = [*grid.prefix, f"kernel({', '.join(map(str, words))})"]
    scope: dict[str, Any] = {"kernel": kernel, **_CONVERSIONS}
    exec("\n    ".join([f"def launch({', '.join(parameters)}):", *body]), scope)
    return scope["launch"]


class Kernel:
    """One generated kernel, in the first configuration that Inductor proposes. Timing others would wait."""

    def __init__(self, name: str, source: str, device_str: str, submit: Any) -> None:
        from torch._inductor.codecache import PyCodeCache

        self._tuner = getattr(PyCodeCache.load(source), name)
        self._binary = submit(functools.partial(_compile, self._tuner, self._tuner.configs[0]))

    @functools.cached_property
    def run(self) -> Callable[..., None]:
        binary = self._binary.result() if isinstance(self._binary, Future) else self._binary
        return _make_launcher(self._tuner, self._tuner.configs[0], binary)

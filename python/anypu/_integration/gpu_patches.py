"""The further changes to PyTorch that running the device on a GPU takes."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

from .patching import Patch
from .tf32 import keep_tf32_switches_apart


def _hide_cuda(cuda: ModuleType) -> None:
    def refuse() -> None:
        raise RuntimeError("The GPU is running the npu device, so this program has no CUDA. Use npu tensors.")

    vars(cuda).update(is_available=lambda: False, device_count=lambda: 0, _lazy_init=refuse)


def _profile_no_cuda(autograd: ModuleType) -> None:
    supported = autograd._supported_activities
    vars(autograd)["_supported_activities"] = lambda: supported() - {autograd.ProfilerActivity.CUDA}


def _drop_python_kernels(native: ModuleType) -> None:
    if hasattr(native, "registry"):
        native.registry.deregister_op_overrides(disable_dispatch_keys="CUDA")


def _triton() -> ModuleType:
    return importlib.import_module("anypu._integration.triton")


def _count_npu_as_a_gpu(utils: ModuleType) -> None:
    utils.GPU_TYPES.append("npu")


def _find_triton(scheduler: ModuleType) -> None:
    vars(scheduler)["has_triton"] = lambda: _triton().is_usable()


def _name_tritons_target(utils: ModuleType) -> None:
    def triton_backend() -> Any:
        from triton.compiler.compiler import make_backend

        return make_backend(_triton().target(_triton().properties().capability))

    vars(utils)["triton_backend"] = triton_backend


def _need_no_driver(helpers: ModuleType) -> None:
    vars(helpers)["set_driver_to_gpu"] = lambda: None


def _compile_in_this_process(module: ModuleType) -> None:
    module.AsyncCompile.use_process_pool = classmethod(lambda _: False)


def _run_unfused_without_triton(inductor: ModuleType) -> None:
    import torch

    original = inductor.compile_fx

    @functools.wraps(original)
    def compile_fx(module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        values = [
            inputs,
            [node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes],
        ]
        leaves = torch.utils._pytree.tree_leaves(values)
        uses_npu = any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in leaves)
        if not uses_npu or _triton().is_usable():
            return original(module, inputs, *args, **kwargs)
        reason = (
            "With --on cuda, torch.compile does not fuse npu code without Triton and a GPU that it supports."
        )
        warnings.warn(reason, stacklevel=1)
        return module.forward

    vars(inductor)["compile_fx"] = compile_fx


GPU_PATCHES = [
    Patch(
        "torch.cuda",
        "is_available device_count _lazy_init",
        "Helpers look for CUDA first, and autograd fails on CUDA tensors once npu is the accelerator.",
        _hide_cuda,
    ),
    Patch(
        "torch.autograd",
        "_supported_activities",
        "Beside a GPU the profiler would choose CUDA by default, and record nothing of npu.",
        _profile_no_cuda,
    ),
    Patch(
        "torch",
        "_C._get_float32_matmul_precision _C._set_float32_matmul_precision _C._get_cublas_allow_tf32 "
        "_C._set_cublas_allow_tf32 _C._get_cudnn_allow_tf32 _C._set_cudnn_allow_tf32 "
        "_C._get_fp32_precision_getter _C._set_fp32_precision_setter backends.cudnn.allow_tf32",
        "These switches would turn TF32 on for npu tensors, and a card reads none of them.",
        keep_tf32_switches_apart,
    ),
    Patch(
        "torch._native",
        "",
        "Some CUDA kernels are replaced by Python ones, which a stream's thread must not call.",
        _drop_python_kernels,
    ),
    Patch(
        "torch._inductor.utils",
        "GPU_TYPES",
        "Inductor schedules for a GPU only on a fixed list of devices.",
        _count_npu_as_a_gpu,
    ),
    Patch(
        "torch._inductor.scheduler",
        "has_triton",
        "Triton counts as missing unless one of those devices is available.",
        _find_triton,
    ),
    Patch(
        "torch.utils._triton",
        "triton_backend",
        "It asks Triton's driver for the GPU's kind, and that needs torch.cuda.",
        _name_tritons_target,
    ),
    Patch(
        "torch._inductor.runtime.triton_helpers",
        "set_driver_to_gpu",
        "Every generated kernel starts that driver.",
        _need_no_driver,
    ),
    Patch(
        "torch._inductor.async_compile",
        "AsyncCompile.use_process_pool",
        "Its worker processes would start it too.",
        _compile_in_this_process,
    ),
    Patch(
        "torch._inductor.compile_fx",
        "compile_fx",
        "Inductor's C++ kernels cannot read a GPU's memory, so without Triton it has nothing to generate.",
        _run_unfused_without_triton,
    ),
]

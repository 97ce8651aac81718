"""The further changes to PyTorch that running the device on a GPU takes."""

import functools
import warnings
from types import ModuleType
from typing import Any

from ._patches import Patch


def _hide_cuda(cuda: ModuleType) -> None:
    def refuse() -> None:
        raise RuntimeError("The GPU is running the npu device, so this program has no CUDA. Use npu tensors.")

    vars(cuda).update(is_available=lambda: False, device_count=lambda: 0, _lazy_init=refuse)


def _drop_python_kernels(native: ModuleType) -> None:
    if hasattr(native, "registry"):
        native.registry.deregister_op_overrides(disable_dispatch_keys="CUDA")


def _leave_npu_graphs_unfused(inductor: ModuleType) -> None:
    import torch

    original = inductor.compile_fx

    @functools.wraps(original)
    def compile_fx(module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        values = [
            inputs,
            [node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes],
        ]
        leaves = torch.utils._pytree.tree_leaves(values)
        if not any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in leaves):
            return original(module, inputs, *args, **kwargs)
        warnings.warn("With --on cuda, torch.compile traces npu code but does not fuse it.", stacklevel=1)
        return module.forward

    vars(inductor)["compile_fx"] = compile_fx


GPU_PATCHES = [
    Patch(
        "torch.cuda",
        "Helpers look for CUDA first, and autograd fails on CUDA tensors once npu is the accelerator.",
        _hide_cuda,
    ),
    Patch(
        "torch._native",
        "Some CUDA kernels are replaced by Python ones, which a stream's thread must not call.",
        _drop_python_kernels,
    ),
    Patch(
        "torch._inductor.compile_fx",
        "Inductor's C++ kernels cannot read a GPU's memory, and its Triton ones need CUDA tensors.",
        _leave_npu_graphs_unfused,
    ),
]

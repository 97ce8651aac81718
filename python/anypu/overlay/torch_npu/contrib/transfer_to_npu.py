"""Importing this makes a CUDA program use `npu` and `hccl`, for the rest of the process.

It is the one place that patches PyTorch wholesale, and only a program that asks for it gets it.
"""

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from anypu._integration.hooks import when_imported

from .. import npu
from .._C._distributed_c10d import ProcessGroupHCCL

_FACTORIES = """tensor as_tensor scalar_tensor empty empty_strided zeros ones full eye arange range
    linspace logspace rand randn randint randperm normal empty_like zeros_like ones_like full_like rand_like
    randn_like randint_like bartlett_window blackman_window hamming_window hann_window kaiser_window
    tril_indices triu_indices from_file sparse_coo_tensor sparse_csr_tensor sparse_compressed_tensor"""
_DEVICE_KEYWORDS = {"device", "device_type", "map_location", "device_id", "device_ids", "output_device"}
# Libraries that choose a device themselves would take the CUDA path, which reads what an npu lacks.
_PROBING_LIBRARIES = re.compile(r"(torch|transformers|accelerate|trl|peft|triton)(\.|$)")


def _rewrite(value: Any) -> Any:
    """Changes what names a CUDA device or NCCL, whole. A file called cuda.pt is neither."""
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?|(?i:nccl)|(\w+:\w+,?)+", value):
        return re.sub(r"(?i)\bnccl\b", "hccl", re.sub(r"\bcuda\b", "npu", value))
    if type(value) is dict:
        return {_rewrite(key): _rewrite(item) for key, item in value.items()}
    return list(map(_rewrite, value)) if type(value) is list else value


def _wrap(owner: object, names: str, positions: Iterable[int] = ()) -> None:
    """Rewrites the device keywords, and the arguments at the given positions."""

    def wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def with_npu(*args: Any, **kwargs: Any) -> Any:
            for name in kwargs.keys() & {*_DEVICE_KEYWORDS, "backend"}:
                kwargs[name] = _rewrite(kwargs[name])
            return function(
                *(_rewrite(arg) if i in positions else arg for i, arg in enumerate(args)), **kwargs
            )

        return with_npu

    for name in names.split():
        setattr(owner, name, wrapped(getattr(owner, name)))


def _wrap_class(name: str) -> None:
    """For PyTorch's built-in classes, whose constructors cannot be replaced."""
    original = getattr(torch, name)

    class Rewriting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            make = original if cls is replacement else super().__call__
            return make(*map(_rewrite, args), **{key: _rewrite(value) for key, value in kwargs.items()})

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original) if cls is replacement else super().__instancecheck__(value)

    replacement = Rewriting(name, (original,), {})
    setattr(torch, name, replacement)


def _replace_cuda_module() -> None:
    real_probe = torch.cuda.is_available

    def is_available() -> bool:
        from_library = _PROBING_LIBRARIES.match(sys._getframe(1).f_globals.get("__name__", ""))
        return real_probe() if from_library else npu.is_available()

    for target, source in ((torch.cuda, npu), (torch.cuda.amp, npu.amp), (torch.cuda.random, npu.random)):
        for name in set(source.__all__) - {"amp"}:
            setattr(target, name, getattr(source, name))
    vars(torch.cuda).update(
        is_available=is_available, CUDAGraph=npu.graphs.NPUGraph, DoubleTensor=npu.FloatTensor
    )
    for name in ("_record_memory_history", "_snapshot", "_dump_snapshot"):
        setattr(torch.cuda.memory, name, getattr(npu.memory, name))
    for name in ("autocast_mode", "common", "grad_scaler"):
        setattr(torch.cuda.amp, name, getattr(npu.amp, name))
    torch.cuda.default_generators = npu.default_generators
    vars(torch._C)["_host_emptyCache"] = npu.host_empty_cache
    when_imported("torch.utils.cpp_extension", lambda builder: _wrap(builder, "include_paths", {0}))
    npu._device.DEVICE_TYPES.add("cuda")


def _replace_tensor_methods() -> None:
    from torch.utils._device import _device_constructors

    # torch.set_default_device knows the factories by identity, so it has to see them before they are wrapped.
    _device_constructors()
    _wrap(torch, _FACTORIES)
    _wrap(torch.fft, "fftfreq rfftfreq")
    _wrap(torch, "set_default_device get_device_module is_autocast_enabled get_autocast_dtype", {0})
    _wrap(torch, "load", {1})
    _wrap(torch.amp, "custom_fwd custom_bwd")
    _wrap(torch.autocast, "__init__", {1})
    _wrap(torch.amp.GradScaler, "__init__", {1})
    _wrap(torch.Tensor, "to new_empty new_empty_strided new_full new_ones new_zeros new_tensor", {1})
    _wrap(torch.nn.Module, "to to_empty", {1})
    _wrap(torch.utils._device.DeviceContext, "__init__", {1})
    for name in ("Generator", "Event"):
        _wrap_class(name)

    def cuda(self: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.npu(_rewrite(device), *args, **kwargs)

    for name, owner, value in [
        ("cuda", torch.Tensor, cuda),
        ("cuda", torch.nn.Module, cuda),
        ("is_cuda", torch.Tensor, vars(torch.Tensor)["is_npu"]),
    ]:
        setattr(owner, name, value)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.to)  # type: ignore[attr-defined]


def _replace_distributed() -> None:
    _wrap(dist, "init_process_group", {0})
    _wrap(dist, "new_group", {2})
    _wrap(dist.ProcessGroup, "_get_backend", {1})
    _wrap(dist.device_mesh, "init_device_mesh", {0})
    _wrap(dist.device_mesh.DeviceMesh, "__init__", {1})
    _wrap(torch.nn.parallel.DistributedDataParallel, "__init__", {2, 3})
    vars(dist).update(
        is_nccl_available=vars(dist)["is_hccl_available"], init_device_mesh=dist.device_mesh.init_device_mesh
    )
    vars(dist)["ProcessGroupNCCL"] = ProcessGroupHCCL
    # Where PyTorch has its own, it would take ours for that and call what only NCCL has.
    vars(dist.distributed_c10d).setdefault("ProcessGroupNCCL", ProcessGroupHCCL)
    when_imported("torch.distributed.fsdp", lambda fsdp: _wrap(fsdp.FullyShardedDataParallel, "__init__"))


def _replace_profiler() -> None:
    """`torch.profiler` records the device itself, so only the activity's name has to change."""
    kinds, original = torch.profiler.ProfilerActivity, torch.profiler.profile.__init__

    @functools.wraps(original)
    def initialize(self: Any, *, activities: Any = None, **options: Any) -> None:
        renamed = activities and [kinds.PrivateUse1 if kind == kinds.CUDA else kind for kind in activities]
        original(self, activities=renamed, **options)

    torch.profiler.profile.__init__ = initialize  # type: ignore[method-assign]


def _unscripted(function: Any, *_: object, **__: object) -> Any:
    warnings.warn("torch.jit.script does nothing under transfer_to_npu.", RuntimeWarning, stacklevel=2)
    return function


if os.environ.get("RANK", "0") == "0":
    warnings.warn("transfer_to_npu: CUDA and NCCL now mean npu and hccl.", ImportWarning, stacklevel=2)
_replace_cuda_module()
_replace_tensor_methods()
_replace_distributed()
_replace_profiler()
# TorchScript cannot compile the wrappers.
vars(torch.jit).update(script=_unscripted, script_method=_unscripted)

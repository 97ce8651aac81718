"""Replaces LlamaFactory's accelerator helper."""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any, ParamSpec, TypeVar

import torch

import anypu
from anypu import device_count as get_device_count
from anypu import set_device, synchronize
from anypu.dist import is_distributed, main_process_first
from anypu.dist import local_rank as get_local_rank
from anypu.dist import local_world_size as get_local_world_size
from anypu.dist import rank as get_rank
from anypu.dist import world_size as get_world_size
from anypu.dist._collectives import Group
from anypu.dist._values import pack

from ._ascend import load_torch_npu

__all__ = [
    "DeviceType",
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "broadcast",
    "get_current_accelerator",
    "get_device_count",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_world_size",
    "is_distributed",
    "is_torch_cuda_available",
    "is_torch_mps_available",
    "is_torch_npu_available",
    "is_torch_xpu_available",
    "main_process_first",
    "operate_tensorlike",
    "requires_accelerator",
    "set_device",
    "synchronize",
]

P = ParamSpec("P")
T = TypeVar("T")

load_torch_npu()


class _StringEnum(str, Enum):
    def __str__(self) -> str:
        return self.value


class DeviceType(_StringEnum):
    CPU = "cpu"
    CUDA = "cuda"
    META = "meta"
    MPS = "mps"
    NPU = "npu"
    XPU = "xpu"


class ReduceOp(_StringEnum):
    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


def requires_accelerator(fn: Callable[P, T]) -> Callable[P, T]:
    """Makes `fn` raise on a PyTorch without `torch.accelerator`."""

    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if not hasattr(torch, "accelerator"):
            raise RuntimeError(f"{fn.__name__} needs torch.accelerator, which this PyTorch lacks")
        return fn(*args, **kwargs)

    return checked


def get_current_accelerator(check_available: bool = True) -> torch.device:
    """The type in use, without an index. Unchecked, it is the one that PyTorch was built for."""
    built_for = None if check_available else torch.accelerator.current_accelerator()
    return built_for or torch.device(anypu.device_type())


def is_torch_cuda_available() -> bool:
    return anypu.is_available("cuda")


def is_torch_mps_available() -> bool:
    return anypu.is_available("mps")


def is_torch_npu_available() -> bool:
    return anypu.is_available("npu")


def is_torch_xpu_available() -> bool:
    return anypu.is_available("xpu")


def all_gather(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """The ranks' tensors, stacked along a new first dimension."""
    return anypu.dist.all_gather(tensor, group)


def all_reduce(tensor: torch.Tensor, op: ReduceOp = ReduceOp.MEAN, group: Group = None) -> torch.Tensor:
    """Reduces in place, and returns the tensor."""
    is_mean = str(getattr(op, "name", op)).strip().lower() in ("mean", "avg")
    if (
        is_mean
        and isinstance(tensor, torch.Tensor)
        and not (tensor.is_floating_point() or tensor.is_complex())
    ):
        raise TypeError(f"all_reduce: a {tensor.dtype} tensor cannot hold a mean; use anypu.dist.all_reduce")
    return _store(tensor, anypu.dist.all_reduce(tensor, op, group))


def broadcast(tensor: torch.Tensor, src: int | None = None, group: Group = None) -> torch.Tensor:
    """Broadcasts in place, by default from the group's first member, and returns the tensor."""
    return _store(tensor, anypu.dist.broadcast(tensor, src, group))


def _store(target: Any, result: Any) -> Any:
    if not isinstance(target, torch.Tensor):
        return result
    with torch.no_grad():
        return target.copy_(result)


def operate_tensorlike(fn: Callable[..., torch.Tensor], data: Any, **kwargs: Any) -> Any:
    """Calls `fn` with the data as a tensor on the accelerator, and returns the kind that came in."""
    if isinstance(data, torch.Tensor):
        return fn(data.to(anypu.device()), **kwargs).to(data.device)
    # These take the data as it is, which lets the ranks' numbers agree on a type.
    if fn in (all_gather, all_reduce, broadcast):
        return fn(data, **kwargs)
    packed = pack(data)
    tensor = packed.tensor
    if anypu.device_type() == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return packed.unpack(fn(tensor.to(anypu.device()), **kwargs).cpu())

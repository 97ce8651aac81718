"""Replaces DiffSynth-Studio's device helper."""

import torch

import anypu
from anypu import device_index as get_device_id
from anypu import device_type as get_available_device_type
from anypu import device_type as get_device_type
from anypu import device_type as parse_device_type
from anypu import empty_cache, synchronize

from .mindspeed import IS_CUDA_AVAILABLE, IS_NPU_AVAILABLE, get_torch_device

__all__ = [
    "IS_CUDA_AVAILABLE",
    "IS_NPU_AVAILABLE",
    "empty_cache",
    "enable_high_precision_for_bf16",
    "get_available_device_type",
    "get_device_id",
    "get_device_name",
    "get_device_type",
    "get_nccl_backend",
    "get_torch_device",
    "is_torch_npu_available",
    "parse_device_type",
    "parse_nccl_backend",
    "synchronize",
]


def is_torch_npu_available() -> bool:
    return anypu.is_available("npu")


def get_device_name() -> str:
    """A device string, such as "npu:0"."""
    return str(anypu.device())


def get_nccl_backend() -> str:
    return anypu.dist.backend()


def parse_nccl_backend(device_type: str | torch.device) -> str:
    return anypu.dist.backend(device_type)


def enable_high_precision_for_bf16() -> None:
    """Forbids TF32 and HF32 in matrix products, and reduced-precision bfloat16 accumulation."""
    anypu.set_precision(fast_matmul=False, reduced_bf16_accumulation=False)

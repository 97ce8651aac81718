"""Moving many tensors into one buffer."""

import itertools
from collections.abc import Sequence

import torch

from anypu._native import C

from ._error_code import ErrCode, pta_error

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def npu_change_data_ptr(dst: torch.Tensor, src: torch.Tensor, index: int) -> int:
    """Makes the storage of `dst` use the memory of `src`, from that element on."""
    return torch.ops.npu.npu_change_data_ptr(dst, src, index)


def _move_into(tensor: torch.Tensor, buffer: torch.Tensor, index: int) -> None:
    if tensor.device.type == "npu":
        C.npu.move_storage_into(tensor, buffer, index * tensor.element_size())
    else:
        tensor.data = buffer.narrow(0, index, tensor.numel()).view_as(tensor)


def _size(tensor: torch.Tensor) -> int:
    return C.npu.physical_size(tensor) if tensor.device.type == "npu" else tensor.numel()


def _why_a_card_refuses(tensor: torch.Tensor) -> str | None:
    if tensor.device.type != "npu":
        return f"Tensors to combine must be on NPU, got {tensor.device.type}."
    if not tensor.is_contiguous():
        return "Tensors to combine must be contiguous."
    return None if tensor.dtype in _DTYPES else "Tensors to combine must be float32, float16 or bfloat16."


def _report_refusal(reason: str) -> None:
    C.npu.note_finding(
        "kernel-limit",
        "npu::npu_combine_tensors",
        reason,
        evidence="Ascend/pytorch torch_npu/utils/combine_tensors.py",
    )


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True
) -> torch.Tensor | None:
    """Returns a flat buffer, and moves each tensor's storage into its part of it."""
    if not list_of_tensor:
        return None
    if any(tensor is None for tensor in list_of_tensor):
        raise RuntimeError("Tensors to combine must not be None" + pta_error(ErrCode.PARAM))
    first = list_of_tensor[0]
    if any((tensor.dtype, tensor.device) != (first.dtype, first.device) for tensor in list_of_tensor):
        raise RuntimeError(
            "Tensors can be combined only if they share a dtype and a device" + pta_error(ErrCode.TYPE)
        )
    if reason := next(filter(None, map(_why_a_card_refuses, list_of_tensor)), None):
        _report_refusal(reason)
    storages = set()
    for tensor in list_of_tensor:
        storage = tensor.untyped_storage()
        # A view takes its own elements along, and not the rest of its storage.
        if not C.npu.fills_storage(tensor) or storage in storages:
            tensor.data = tensor.clone(memory_format=torch.contiguous_format)
        storages.add(storage)
    *starts, total = itertools.accumulate(map(_size, list_of_tensor), initial=0)
    combined = first.new_zeros(total)
    for tensor, start in zip(list_of_tensor, starts, strict=True):
        if require_copy_value:
            combined.narrow(0, start, tensor.numel()).copy_(tensor.flatten())
        _move_into(tensor, combined, start)
    return combined


def get_part_combined_tensor(
    combined_tensor: torch.Tensor | None, index: int, size: int
) -> torch.Tensor | None:
    if combined_tensor is None or size == 0:
        return None
    part = combined_tensor.narrow(0, index, size)
    if part.device.type != "npu" or not part.is_contiguous():
        return part
    with_own_storage = torch.empty_like(part)
    _move_into(with_own_storage, part, int(part.storage_offset()))
    return with_own_storage


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    """Whether every tensor still lies in the buffer, and is contiguous."""
    if combined_tensor is None:
        return not list_of_tensor
    start, end = combined_tensor.data_ptr(), combined_tensor.data_ptr() + combined_tensor.nbytes
    return all(
        tensor is not None and start <= tensor.data_ptr() < end and tensor.is_contiguous()
        for tensor in list_of_tensor
    )

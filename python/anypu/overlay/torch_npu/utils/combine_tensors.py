"""Moving many tensors into one buffer."""

from collections.abc import Sequence

import torch

from ._error_code import ErrCode, pta_error


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True
) -> torch.Tensor | None:
    """Returns a flat buffer, and makes each tensor a view of its part of it."""
    if not list_of_tensor:
        return None
    first = list_of_tensor[0]
    if any((tensor.dtype, tensor.device) != (first.dtype, first.device) for tensor in list_of_tensor):
        raise RuntimeError(
            "Tensors can be combined only if they share a dtype and a device" + pta_error(ErrCode.TYPE)
        )
    sizes = [tensor.numel() for tensor in list_of_tensor]
    combined = first.new_zeros(sum(sizes))
    for tensor, part in zip(list_of_tensor, combined.split(sizes), strict=True):
        tensor.data = part.view_as(tensor).copy_(tensor) if require_copy_value else part.view_as(tensor)
    return combined


def get_part_combined_tensor(
    combined_tensor: torch.Tensor | None, index: int, size: int
) -> torch.Tensor | None:
    return None if combined_tensor is None or size == 0 else combined_tensor.narrow(0, index, size)


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    """Whether every tensor still lies in the buffer."""
    if combined_tensor is None:
        return not list_of_tensor
    start, end = combined_tensor.data_ptr(), combined_tensor.data_ptr() + combined_tensor.nbytes
    return all(tensor is not None and start <= tensor.data_ptr() < end for tensor in list_of_tensor)

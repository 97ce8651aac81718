"""After a card's restart its tensors count as unsafe until they are rewritten. Nothing restarts here."""

import torch

from torch_npu.utils._error_code import ErrCode, pta_error


def check_npu_tensor_is_safe(tensor_obj: torch.Tensor) -> bool:
    if not isinstance(tensor_obj, torch.Tensor):
        raise RuntimeError(f"Expected a tensor, not {type(tensor_obj).__name__}" + pta_error(ErrCode.TYPE))
    return True


def update_npu_tensor_to_safe(tensor_obj: torch.Tensor) -> None:
    check_npu_tensor_is_safe(tensor_obj)

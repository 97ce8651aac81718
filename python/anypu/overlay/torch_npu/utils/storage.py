"""Checkpoints that the vendor's releases up to 2.8 wrote call a function by this path."""

from typing import Any

import torch

from ..npu._format import npu_format_cast


def _rebuild_npu_tensor(
    storage: torch.TypedStorage,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: Any,
    npu_storage_info: int | bool,
) -> torch.Tensor:
    if not isinstance(npu_storage_info, int) or not -1 <= npu_storage_info < 256:
        raise ValueError(f"This checkpoint is damaged: a tensor's format is {npu_storage_info!r:.60}")
    tensor = torch._utils._rebuild_tensor(storage, storage_offset, size, stride)
    # The file says "cpu" for every storage, so only an explicit device keeps the tensor there.
    wanted = torch.serialization._serialization_tls.map_location
    if not (isinstance(wanted, str | torch.device) and torch.device(wanted).type in ("cpu", "meta")):
        tensor = tensor if tensor.device.type == "npu" else tensor.to("npu")
        if not isinstance(npu_storage_info, bool):
            tensor = npu_format_cast(tensor, npu_storage_info)
    tensor._backward_hooks = backward_hooks
    return tensor.requires_grad_(requires_grad)

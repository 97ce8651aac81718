"""How multiprocessing pickles npu tensors and events: as handles of the same memory."""

import functools
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from anypu._native import C

from ..npu.streams import Event, _InterprocessEvent

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]


def rebuild_npu_event(device: torch.device, handle: bytes) -> Event:
    return Event.from_ipc_handle(device, handle)


def rebuild_npu_tensor(
    tensor_cls: type[torch.Tensor],
    tensor_size: Sequence[int],
    tensor_stride: Sequence[int],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: Any,
    requires_grad: bool,
) -> torch.Tensor:
    """The arguments up to the device stand where CUDA's do, since programs replace the device by position."""
    device = torch.device("npu", storage_device)
    tensor = torch.empty(0, dtype=dtype, device=device)
    storage = (
        C.npu.receive_storage(storage_handle, device.index) if storage_handle else tensor.untyped_storage()
    )
    tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad=requires_grad)
    return tensor.requires_grad_(requires_grad)


def _reduce_event(event: Event) -> Reduction:
    return rebuild_npu_event, (event.device, event.ipc_handle())


def _reduce_tensor(tensor: torch.Tensor) -> Reduction:
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "Autograd cannot cross processes, so send a non-leaf npu tensor's detach() instead"
        )
    torch.utils.hooks.warn_if_has_hooks(tensor)
    plain = tensor.resolve_conj().resolve_neg()
    storage = plain.untyped_storage()
    handle = C.npu.lend_storage(storage) if storage.nbytes() and storage.data_ptr() else None
    layout = (plain.size(), plain.stride(), plain.storage_offset())
    place = (type(storage), tensor.dtype, tensor.device.index, handle)
    return rebuild_npu_tensor, (type(tensor), *layout, *place, tensor.requires_grad)


def _register(reductions: Any) -> None:
    """Wraps PyTorch's functions where they are registered, and where programs call them by name."""
    other_tensor, other_storage = reductions.reduce_tensor, reductions.reduce_storage

    @functools.wraps(other_tensor)
    def reduce_tensor(tensor: torch.Tensor) -> Any:
        dense = tensor.layout == torch.strided and not tensor.is_nested
        return _reduce_tensor(tensor) if dense and tensor.device.type == "npu" else other_tensor(tensor)

    @functools.wraps(other_storage)
    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type == "npu":
            raise RuntimeError("Cannot pickle an npu storage for another process; send a tensor instead")
        return other_storage(storage)

    reductions.reduce_tensor, reductions.reduce_storage = reduce_tensor, reduce_storage
    # Not init_reductions(), which would undo what other libraries have registered for storages and events.
    for tensor_cls in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(tensor_cls, reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, reduce_storage)
    for event_cls in (Event, _InterprocessEvent):
        ForkingPickler.register(event_cls, _reduce_event)

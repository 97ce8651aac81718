"""Starting, counting and selecting devices."""

import multiprocessing
from collections.abc import Callable
from typing import Any

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from ._settings import check_init_config

DeviceLike = torch.device | str | int | None
# transfer_to_npu adds "cuda".
DEVICE_TYPES = {"npu"}
# Bound now, since programs point this name of torch.accelerator at the function below.
_synchronize = torch.accelerator.synchronize


def device_index(device: DeviceLike) -> int:
    """The index that an argument means. None and a bare "npu" mean the current device."""
    if isinstance(device, str):
        device = torch.device(device)
    elif isinstance(device, _DeviceContext):
        return device.idx
    if isinstance(device, torch.device):
        if device.type not in DEVICE_TYPES:
            raise ValueError(f"Expected a npu device, but got: {device}" + pta_error(ErrCode.VALUE))
        device = device.index
    # A card takes a float for the current device too.
    if device is None or isinstance(device, float):
        return C.npu.current_device()
    if not isinstance(device, int):
        raise TypeError(
            f"Expected a device, its name or its index, but got: {device!r}" + pta_error(ErrCode.TYPE)
        )
    return device


def existing_index(device: DeviceLike, words: str = "Invalid device id") -> int:
    """`words` are those of the card's error."""
    index = device_index(device)
    if not 0 <= index < device_count():
        message = f"{words} {index}: the device count is {device_count()}"
        raise AssertionError(message + pta_error(ErrCode.VALUE))
    return index


def starts_a_card(call: str) -> None:
    """For a call that needs no device here. See Note [A card's start]."""
    # The vendor notices only multiprocessing's forks at such a call.
    if C.npu.note_starting_call(call) and multiprocessing.parent_process() is not None:
        C.npu.note_use_after_fork(call)


def init() -> None:
    """Starts the device, which its first use would do anyway."""
    check_init_config()
    C.npu.start()


def is_initialized() -> bool:
    return C.npu.started()


def is_in_bad_fork() -> bool:
    return C.npu.in_bad_fork()


def lazy_call(callback: Callable[[], object], **_: Any) -> None:
    # Nothing that callers defer, seeding above all, needs the device to have started.
    callback()


def device_count() -> int:
    return C.npu.device_count()


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    starts_a_card("torch.npu.current_device")
    return C.npu.current_device()


def set_device(device: DeviceLike) -> None:
    """Selects this thread's device. A negative index does nothing."""
    index = device_index(device)
    if index >= 0:
        init()
        C.npu.set_device(index)


def exchange_device(device: int) -> int:
    if device < 0:
        return -1
    previous = current_device()
    C.npu.set_device(device)
    return previous


def synchronize(device: DeviceLike = None) -> None:
    """Waits for every stream of the device, and raises the first error of their work."""
    _synchronize(existing_index(device))


class device:
    """Selects a device for a block. A negative index does nothing."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = device_index(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = exchange_device(self.idx)

    def __exit__(self, *_: object) -> None:
        exchange_device(self.prev_idx)


_DeviceContext = device


class device_of(device):
    """Selects the device of a tensor or storage for a block, if that is an npu."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device.index if obj.device.type == "npu" else -1)

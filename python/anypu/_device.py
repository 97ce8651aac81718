"""Devices, memory, precision and random state."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from ._native import C

DeviceLike = torch.device | str | int | None


class DeviceProperties(NamedTuple):
    """What a device cannot tell is None."""

    name: str | None
    total_memory: int | None
    compute_units: int | None


class Memory(NamedTuple):
    """Bytes. What a device cannot tell is None."""

    allocated: int | None
    reserved: int | None
    peak_allocated: int | None
    peak_reserved: int | None
    free: int | None
    total: int | None


class Precision(NamedTuple):
    """Fast allows float32 work in TF32 or HF32. A switch that the device lacks is None."""

    fast_matmul: bool | None
    fast_conv: bool | None
    reduced_bf16_accumulation: bool | None


# A Python wrapper would cost as much as these do.
if TYPE_CHECKING:

    def device(device: DeviceLike = None) -> torch.device: ...
    def device_type(device: DeviceLike = None) -> str: ...
    def device_index(device: DeviceLike = None) -> int: ...
    def device_count(device: DeviceLike = None) -> int: ...
    def is_available(type: DeviceLike = None) -> bool: ...
    def synchronize(device: DeviceLike = None) -> None: ...
    def set_device(index: DeviceLike = None) -> torch.device: ...
    def empty_cache(device: DeviceLike = None) -> None: ...
else:
    device = C.portable.device
    device_type = C.portable.device_type
    device_index = C.portable.device_index
    device_count = C.portable.device_count
    is_available = C.portable.is_available
    synchronize = C.portable.synchronize
    set_device = C.portable.set_device
    empty_cache = C.portable.empty_cache


def parse_device(text: str | torch.device) -> torch.device:
    """Reads "type" or "type:index", ignoring case and outer spaces. The device need not exist."""
    if not isinstance(text, str | torch.device):
        raise TypeError(f"parse_device: expected a string or a torch.device, but got {text!r}")
    return C.portable.parse_device(text)


def device_name(device: DeviceLike = None) -> str | None:
    """The product's name, such as "Ascend910B3"."""
    return C.portable.device_name(device)


def device_properties(device: DeviceLike = None) -> DeviceProperties:
    """The device's name, its memory in bytes and its number of multiprocessors or cores."""
    return DeviceProperties(*C.portable.device_properties(device))


def memory(device: DeviceLike = None) -> Memory:
    """The allocator's figures; on the CPU, the process's."""
    return Memory(*C.portable.memory(device))


def reset_peak_memory(device: DeviceLike = None) -> None:
    """Sets the peaks to the present values."""
    C.portable.reset_peak_memory(device)


def precision(device: DeviceLike = None) -> Precision:
    """The switches as they stand. `set_precision(*saved)` puts them back."""
    return Precision(*C.portable.precision(device))


def set_precision(
    fast_matmul: bool | None = None,
    fast_conv: bool | None = None,
    reduced_bf16_accumulation: bool | None = None,
    device: DeviceLike = None,
) -> None:
    """Changes the switches that are given and that the device has."""
    C.portable.set_precision(fast_matmul, fast_conv, reduced_bf16_accumulation, device)


def manual_seed(seed: int) -> None:
    """Seeds PyTorch's default generators on the CPU and on every device, without starting one."""
    torch.manual_seed(seed)


def rng_state(device: DeviceLike = None) -> torch.Tensor:
    """A copy of the state of one device's default generator."""
    return C.portable.rng_state(device)


def set_rng_state(state: torch.Tensor, device: DeviceLike = None) -> None:
    """Restores what `rng_state` gave for that type of device."""
    C.portable.set_rng_state(state, device)

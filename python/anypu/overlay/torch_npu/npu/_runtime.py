"""What `torch.npu.npurt()` gives. As in C, each function returns 0 or the number of an error."""

import ctypes

from anypu._native import C

_INVALID_PARAMETER = 100000
_registered_sizes: dict[int, int] = {}


def npuStreamCreate(address: int, /) -> int:
    """Writes the handle of a new stream of the current device to the address."""
    if address == 0:
        return _INVALID_PARAMETER
    ctypes.c_void_p.from_address(address).value = C.npu.create_external_stream()
    return 0


def npuStreamDestroy(handle: int, /) -> int:
    return 0 if C.npu.destroy_external_stream(handle) else _INVALID_PARAMETER


def npuHostRegister(address: int, size: int, flags: int, /) -> int:
    """A hint. Copies from the memory stay those of pageable memory."""
    if address == 0 or size == 0:
        return _INVALID_PARAMETER
    _registered_sizes[address] = size
    return 0


def npuHostUnregister(address: int, /) -> int:
    return 0 if _registered_sizes.pop(address, 0) else _INVALID_PARAMETER

"""The caching allocator's statistics and controls."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from . import _memory_tools, streams
from ._device import DeviceLike, existing_index, is_initialized
from ._memory_tools import MemPool, NPUPluggableAllocator, memory_snapshot, memory_summary, use_mem_pool

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

_record_memory_history = _memory_tools.record_memory_history
_snapshot = _memory_tools.snapshot
_dump_snapshot = _memory_tools.dump_snapshot
_set_allocator_settings = _memory_tools.set_allocator_settings
_raw_allocations: dict[int, torch.UntypedStorage] = {}


def _flatten(stats: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, value in stats.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _index_for_stats(device: DeviceLike) -> int:
    return existing_index(device, "Invalid device argument")


def _total(stat: str, figure: str, device: DeviceLike) -> int:
    stats = memory_stats_as_nested_dict(device)
    return stats[stat]["all"][figure] if stats else 0


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    """Empty until the device has started."""
    return C.npu.memory_stats(_index_for_stats(device)) if is_initialized() else {}


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return OrderedDict(sorted(_flatten(memory_stats_as_nested_dict(device))))


def memory_allocated(device: DeviceLike = None) -> int:
    return _total("allocated_bytes", "current", device)


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _total("allocated_bytes", "peak", device)


def memory_reserved(device: DeviceLike = None) -> int:
    return _total("reserved_bytes", "current", device)


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _total("reserved_bytes", "peak", device)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    C.npu.reset_peak_stats(_index_for_stats(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    C.npu.reset_accumulated_stats(_index_for_stats(device))


# Older names.
memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that this process has not reserved, and the device's capacity."""
    return C.npu.memory_info(existing_index(device))


def empty_cache() -> None:
    if is_initialized():
        C.npu.collect_returned_storages()
    C.npu.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"The memory fraction must be a float, not {fraction!r}" + pta_error(ErrCode.TYPE))
    C.npu.set_memory_fraction(existing_index(device), fraction)


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return C.npu.memory_fraction(existing_index(device))


def get_allocator_backend() -> str:
    return "native"


def caching_allocator_alloc(size: int, device: DeviceLike = None, stream: torch.Stream | None = None) -> int:
    """Returns the address of that many bytes, which stay allocated until `caching_allocator_delete`."""
    with streams.stream(stream):
        storage = torch.UntypedStorage(size, device=torch.device("npu", existing_index(device)))
    _raw_allocations[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_allocations.pop(mem_ptr, None) is None and mem_ptr != 0:
        raise RuntimeError(f"{mem_ptr:#x} is not from caching_allocator_alloc" + pta_error(ErrCode.PTR))


def erase_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Undoes `tensor.record_stream(stream)`. Order the two streams with an event first."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(stream, torch.Stream):
        given = f"{type(tensor).__name__} and {type(stream).__name__}"
        raise TypeError(f"erase_stream takes a tensor and a stream, not {given}" + pta_error(ErrCode.TYPE))
    C.npu.erase_stream(tensor, stream)


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return C.npu.host_memory_stats() if is_initialized() else {}


def host_memory_stats() -> dict[str, int]:
    return OrderedDict(sorted(_flatten(host_memory_stats_as_nested_dict())))


def reset_peak_host_memory_stats() -> None:
    C.npu.reset_peak_host_stats()


def reset_accumulated_host_memory_stats() -> None:
    C.npu.reset_accumulated_host_stats()


def host_empty_cache() -> None:
    if is_initialized():
        C.npu.empty_host_cache()

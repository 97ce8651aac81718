"""Names that drive a card's own hardware or toolkit. A hint is stored; the rest raises and says why."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error, unsupported
from ._device import DeviceLike, existing_index, starts_a_card
from ._settings import check_scope_name

_REASONS = {
    "it is a tool of the CANN toolkit": "set_aoe init_dump set_dump finalize_dump obfuscation_initialize "
    "obfuscation_calculate obfuscation_finalize",
    "it tests or resets a card's hardware": "stop_device restart_device check_uce_in_memory stress_detect",
    "it reads a card's hardware counters": "utilization",
    "arithmetic here follows IEEE rules, so look for Inf and NaN instead": "get_npu_overflow_flag",
    "it would have to call a card's driver": "change_current_allocator",
    "later releases dropped it; use use_mem_pool": "MemPoolContext",
}


def _refusal(name: str, reason: str) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> None:
        raise unsupported(f"torch.npu.{name}", reason)

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = f"Unsupported: {reason}."
    return refuse


UNSUPPORTED = {name: _refusal(name, reason) for reason, names in _REASONS.items() for name in names.split()}

_core_limits: dict[object, dict[str, int]] = {}


def _limit_of(owner: object, default: dict[str, int]) -> dict[str, int]:
    return dict(_core_limits.get(owner, default))


def _set_limit(owner: object, current: dict[str, int], cube_num: int, vector_num: int) -> None:
    given = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    _core_limits[owner] = {name: current[name] if count == -1 else count for name, count in given.items()}


def _checked(stream: torch.Stream) -> torch.Stream:
    if not isinstance(stream, torch.Stream):
        raise AssertionError(f"Expected a stream, but got: {stream!r}" + pta_error(ErrCode.TYPE))
    return stream


def _plain_index(call: str, device: DeviceLike) -> int:
    if type(device) is not int:
        C.npu.note_finding(
            "kernel-limit",
            call,
            "A card takes only a plain integer for the device.",
            evidence="Ascend/pytorch torch_npu/npu/npu_config.py",
            instead="Pass the device's index.",
            error=TypeError,
            code=2,
            words="device must be an int",
        )
    index = existing_index(device)
    starts_a_card(f"torch.npu.{call}")
    return index


def _device_limit(index: int) -> dict[str, int]:
    chip = C.npu.chip()
    return _limit_of(index, {"cube_core_num": chip.cube_cores, "vector_core_num": chip.vector_cores})


def get_device_limit(device: DeviceLike) -> dict[str, int]:
    return _device_limit(_plain_index("get_device_limit", device))


def set_device_limit(device: DeviceLike, cube_num: int = -1, vector_num: int = -1) -> None:
    """A quota of cores. It is stored and has no effect."""
    index = _plain_index("set_device_limit", device)
    _set_limit(index, _device_limit(index), cube_num, vector_num)


def get_stream_limit(stream: torch.Stream) -> dict[str, int]:
    return _limit_of(_checked(stream), _device_limit(stream.device_index))


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    """A quota of cores. It is stored and has no effect."""
    _set_limit(stream, get_stream_limit(stream), cube_num, vector_num)


def reset_stream_limit(stream: torch.Stream) -> None:
    _core_limits.pop(_checked(stream), None)


def clear_npu_overflow_flag() -> None:
    warnings.warn("Arithmetic here follows IEEE rules and has no overflow flag.", stacklevel=2)


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """A fusion hint without effect."""
    check_scope_name("torch.npu.super_kernel_scope_begin", scope_name)


def super_kernel_scope_end(scope_name: str | None = None) -> None:
    """A fusion hint without effect."""
    check_scope_name("torch.npu.super_kernel_scope_end", scope_name)


def empty_virt_addr_cache() -> None:
    """A hint without effect: address ranges are released with their memory."""


def ipc_collect() -> None:
    """Frees tensors that were kept only for other processes, if those have let go of them or died."""
    C.npu.collect_returned_storages()

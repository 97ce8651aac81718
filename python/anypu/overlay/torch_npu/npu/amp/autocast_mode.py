import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch


class autocast(torch.autocast):
    """The same as `torch.autocast("npu", ...)`."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", enabled=enabled, dtype=dtype, cache_enabled=cache_enabled)


def _warn_deprecated(name: str) -> None:
    message = f"torch.npu.amp.{name} is deprecated. Use torch.amp.{name}(device_type='npu')."
    warnings.warn(message, FutureWarning, stacklevel=3)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    _warn_deprecated("custom_fwd")
    decorate = functools.partial(torch.amp.custom_fwd, device_type="npu", cast_inputs=cast_inputs)
    return decorate if fwd is None else decorate(fwd)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    _warn_deprecated("custom_bwd")
    return torch.amp.custom_bwd(bwd, device_type="npu")


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)

import math
import re

import torch

from anypu._native import C

from ..utils import get_cann_version
from ..utils._error_code import ErrCode, pta_error
from ._device import DeviceLike, device_index, starts_a_card
from .memory import erase_stream

__all__ = ["get_cann_version", "is_support_inf_nan", "npu_check_overflow"]

_erase_stream = erase_stream


def _get_device_index(device: DeviceLike, optional: bool = False, allow_cpu: bool = False) -> int:
    named = torch.device(device) if isinstance(device, str) else device
    if allow_cpu and isinstance(named, torch.device) and named.type == "cpu":
        return -1
    if not optional and getattr(named, "index", named) is None:
        raise ValueError(f"Expected a device with an index, but got: {device}" + pta_error(ErrCode.VALUE))
    return device_index(named)


def _release_order(version: str) -> list[tuple[bool, int]]:
    """A candidate or a trial build, such as 8.1.RC1, comes before the numbered releases of its series."""
    return [(part.isdigit(), int(re.sub(r"\D", "", part) or 0)) for part in version.split(".")[:3]]


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _release_order(get_cann_version(module)) >= _release_order(version)


def is_support_inf_nan() -> bool:
    starts_a_card("torch.npu.utils.is_support_inf_nan")
    return C.npu.chip().has_inf_and_nan


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    return not math.isfinite(grad.float().sum().item() if isinstance(grad, torch.Tensor) else grad)

import math

import torch

from anypu._native import C

from ..utils import get_cann_version
from ._device import starts_a_card
from .memory import erase_stream

__all__ = ["get_cann_version", "is_support_inf_nan", "npu_check_overflow"]

_erase_stream = erase_stream


def is_support_inf_nan() -> bool:
    starts_a_card("torch.npu.utils.is_support_inf_nan")
    return C.npu.chip().has_inf_and_nan


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    return not math.isfinite(grad.float().sum().item() if isinstance(grad, torch.Tensor) else grad)

"""The vendor's numerical tools, over anypu's own."""

import atexit
import logging
import os
import time
import warnings
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from anypu import _gradient_monitor, _hifloat8_tensor
from anypu._integration.failures import failing_the_process
from anypu._native import C

from .utils._error_code import ErrCode, pta_error


class HiFloat8Tensor(_hifloat8_tensor.HiFloat8Tensor):
    """`anypu.HiFloat8Tensor`, except that it moves what it is given to npu."""

    @staticmethod
    def _place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.device.type == "npu" else tensor.to("npu")

    @staticmethod
    def _value_error(message: str) -> ValueError:
        return ValueError(message + pta_error(ErrCode.VALUE))


torch.serialization.add_safe_globals([HiFloat8Tensor])


def matmul_checksum(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """True if `c` was not `a @ b`, in which case it is now. `anypu.check_matmul` finds more."""
    for name, value in (("a", a), ("b", b), ("c", c)):
        if not isinstance(value, torch.Tensor) or value.device.type != "npu":
            raise TypeError(f"matmul_checksum: {name} must be an npu tensor" + pta_error(ErrCode.PARAM))
    return C.numerics.matmul_checksum(a, b, c)


def _read_variables() -> tuple[Any, int]:
    """The detector's settings, and the level of the older switch where that applies."""
    text, level = os.environ.get("NPU_ASD_CONFIG", "").strip(), 0
    if not text:
        given = os.environ.get("NPU_ASD_ENABLE", "").strip() or "0"
        if given not in ("0", "1", "2", "3"):
            raise ValueError(
                f"NPU_ASD_ENABLE must be 0, 1, 2 or 3, but is {given!r}" + pta_error(ErrCode.VALUE)
            )
        level = int(given)
    if level:
        text = "enable:true,strikes_num:1"
        if thresholds := os.environ.get("NPU_ASD_UPPER_THRESH", "").strip():
            first, _, second = thresholds.partition(",")
            text += f",upper_thresh1:{first},upper_thresh2:{second}"
    settings = C.numerics.DetectorSettings()
    try:
        complaints = settings.read(text)
    except ValueError as error:
        raise ValueError(f"NPU_ASD_CONFIG: {error}" + pta_error(ErrCode.VALUE)) from None
    for complaint in complaints:
        warnings.warn(f"A setting of the gradient monitor is ignored: {complaint}", stacklevel=1)
    return settings, level


def monitor_if_asked() -> None:
    """Has the first model that trains monitored, if the variables say so."""
    settings, level = _read_variables()
    if not settings.enable:
        return
    if level == 3:
        _gradient_monitor.logger.setLevel(logging.INFO)
        if not _gradient_monitor.logger.hasHandlers():
            _gradient_monitor.logger.addHandler(logging.StreamHandler())

    def attach(module: torch.nn.Module) -> None:
        if any(torch.nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            return
        if any(parameter.requires_grad for parameter in module.parameters()):
            hook.remove()
            monitor = object.__new__(_gradient_monitor.GradientMonitor)
            monitor._start(module, settings, level >= 2, time.monotonic)
            atexit.register(failing_the_process()(monitor.close))

    def before_forward(module: torch.nn.Module, _: Any) -> None:
        if module.training and torch.is_grad_enabled():
            (torch.compiler.disable(attach) if torch.compiler.is_dynamo_compiling() else attach)(module)

    hook = register_module_forward_pre_hook(before_forward)

"""Switches that help to find synchronizations and sources of nondeterminism."""

from typing import Any

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error

_SYNC_MODES = ["default", "warn", "error"]


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Makes operators that wait for the device warn (1, "warn") or raise (2, "error")."""
    if debug_mode not in (*_SYNC_MODES, 0, 1, 2):
        choices = ", ".join(f"`{mode}`" for mode in _SYNC_MODES) if isinstance(debug_mode, str) else "0,1,2"
        message = f"invalid value of debug_mode, expected one of {choices}, and not {debug_mode!r}"
        raise RuntimeError(message + pta_error(ErrCode.VALUE))
    C.npu.set_sync_debug_mode(_SYNC_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode)


def get_sync_debug_mode() -> int:
    return C.npu.sync_debug_mode()


class _SwitchDeterminism(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, on: bool) -> torch.Tensor:
        ctx.on = on
        torch.use_deterministic_algorithms(on)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.on)
        return grad, None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Turns determinism on here, and off again when backward returns to this point."""
    return _SwitchDeterminism.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Turns determinism off here, and on again when backward returns to this point."""
    return _SwitchDeterminism.apply(tensor, False)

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


def _report_use_in_a_graph(name: str) -> None:
    try:
        C.npu.note_finding(
            "kernel-limit",
            f"torch.npu.{name}",
            "A card does not allow this in a compiled function.",
            evidence="Ascend/pytorch torch_npu/npu/deterministic.py",
            instead="Call it outside the compiled function.",
            words="Attempt to trace forbidden callable",
        )
    except RuntimeError as refusal:
        # It is Dynamo that refuses on a card, with this type.
        raise AssertionError(str(refusal)) from None


# Dynamo then runs it while it traces. The decorator that says so would import Dynamo.
vars(_report_use_in_a_graph)["_dynamo_marked_constant"] = True


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Turns determinism on here, and off again when backward returns to this point."""
    if torch.compiler.is_dynamo_compiling():
        _report_use_in_a_graph("enable_deterministic_with_backward")
    return _SwitchDeterminism.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Turns determinism off here, and on again when backward returns to this point."""
    if torch.compiler.is_dynamo_compiling():
        _report_use_in_a_graph("disable_deterministic_with_backward")
    return _SwitchDeterminism.apply(tensor, False)

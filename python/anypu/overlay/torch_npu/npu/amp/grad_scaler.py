import inspect
from typing import Any

import torch

# A scaler that was pickled on a card names the second by this module.
from torch.amp.grad_scaler import OptState, _refresh_per_optimizer_state  # noqa: F401

from anypu._native import C

from ...utils._error_code import ErrCode, pta_error
from .. import _card


def _check_takes_scaler(optimizer: torch.optim.Optimizer) -> None:
    """The vendor hands its scaler to an optimizer that unscales by itself, as PyTorch no longer does."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return
    try:
        inspect.signature(optimizer.step).bind_partial(grad_scaler=None)
    except TypeError:
        C.npu.note_finding(
            "bad-setting",
            "torch.npu.amp.GradScaler.step",
            "It passes grad_scaler= to an optimizer with fused=True, whose step() does not take that.",
            evidence="Ascend/pytorch torch_npu/npu/amp/grad_scaler.py",
            instead='Use torch.amp.GradScaler("npu"), or an optimizer that is not fused.',
            error=TypeError,
            code=1,
            words="step() got an unexpected keyword argument 'grad_scaler'",
        )


class GradScaler(torch.amp.GradScaler):
    """PyTorch's scaler with the vendor's arguments and state.

    Once one optimizer has overflowed, every later step is skipped until `update()`.
    With `dynamic=False` the scale is fixed, overflow is not looked for, and every step is taken.
    """

    get_npu_overflow_flag = staticmethod(_card.UNSUPPORTED["get_npu_overflow_flag"])
    clear_npu_overflow_flag = staticmethod(_card.clear_npu_overflow_flag)

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not (growth_factor > 1 > backoff_factor):
            given = f"{growth_factor} and {backoff_factor}"
            message = f"The growth factor must be above 1 and the backoff factor below 1, not {given}"
            raise ValueError(message + pta_error(ErrCode.VALUE))
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def scale(self, outputs: Any) -> Any:
        if self._enabled and isinstance(outputs, torch.Tensor) and outputs.device.type != "npu":
            raise ValueError(
                f"Only npu tensors can be scaled, not one on {outputs.device}" + pta_error(ErrCode.VALUE)
            )
        return super().scale(outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("unscale_")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is not OptState.READY:
            super().unscale_(optimizer)  # It raises, in the words that programs know.
        # PyTorch takes the reciprocal in float64, which a card lacks.
        overflow = scale.new_zeros(())
        state["found_inf_per_device"] = self._unscale_grads_(optimizer, scale.reciprocal(), overflow, False)
        state["stage"] = OptState.UNSCALED

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled or "closure" in kwargs:
            return super().step(optimizer, *args, **kwargs)
        _check_takes_scaler(optimizer)
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY and len(self._per_optimizer_states) > 1:
            self.unscale_(optimizer)
        # PyTorch reads only this optimizer's flags, so they take over the others'.
        others = [each for each in self._per_optimizer_states.values() if each is not state]
        for flag in state["found_inf_per_device"].values():
            for other in (found for each in others for found in each["found_inf_per_device"].values()):
                flag.copy_(torch.maximum(flag, other.to(flag.device)))
        return super().step(optimizer, *args, **kwargs)

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if not allow_fp16 and any(p.grad is not None and p.grad.dtype == torch.float16 for p in parameters):
            raise TypeError("Attempting to unscale FP16 gradients." + pta_error(ErrCode.TYPE))
        overflows = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        if not self._dynamic:
            for overflow in overflows.values():
                overflow.zero_()
        return overflows

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        keeps_scale = new_scale is None and not self._dynamic and self._scale is not None
        super().update(self._scale if keeps_scale else new_scale)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As on a card, the state of a CUDA scaler is refused, since it lacks "dynamic"."""
        if self._enabled and state_dict:
            self._dynamic = state_dict["dynamic"]
        super().load_state_dict(state_dict)

from collections.abc import Callable
from typing import Any

import torch

from ..utils import npu_combine_tensors
from ..utils._error_code import ErrCode, pta_error

_DTYPES = (torch.float32, torch.float16)


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """At first use, parameters that have gradients move into one float32 and one float16 buffer, and so
    do the gradients. Other parameters never join."""

    _bound_grads: dict[torch.Tensor, torch.Tensor] | None = None

    def __init__(self, params: Any, defaults: Any = None, *, default: Any = None) -> None:
        """`default` is the vendor's name for `defaults`."""
        super().__init__(params, default if defaults is None else defaults)

    def _update(self) -> None:
        """Takes one step. Every parameter that has a gradient is in the buffers."""
        raise NotImplementedError

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @torch.no_grad()
    def _bind(self) -> dict[torch.Tensor, torch.Tensor]:
        if not self._bound_grads:
            grads = {
                parameter: parameter.grad for parameter in self._parameters() if parameter.grad is not None
            }
            if strangers := {parameter.dtype for parameter in grads} - set(_DTYPES):
                message = f"Fused optimizers take float32 and float16 parameters, not {strangers.pop()}"
                raise TypeError(message + pta_error(ErrCode.TYPE))
            members = [[parameter for parameter in grads if parameter.dtype == dtype] for dtype in _DTYPES]
            self._combined_params = [npu_combine_tensors(parameters) for parameters in members]
            self._combined_grads = [
                npu_combine_tensors([grads[p] for p in parameters]) for parameters in members
            ]
            self._bound_grads = grads
        # `model.zero_grad()` drops the gradients, and backward then makes new ones elsewhere.
        for parameter, bound in self._bound_grads.items():
            if parameter.grad is not bound:
                parameter.grad = bound.zero_() if parameter.grad is None else bound.copy_(parameter.grad)
        return self._bound_grads

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        bound = self._bind()
        latecomers = {parameter: parameter.grad for parameter in self._parameters() if parameter not in bound}
        try:
            for parameter in latecomers:
                parameter.grad = None
            with torch.no_grad():
                self._update()
        finally:
            for parameter, grad in latecomers.items():
                parameter.grad = grad
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError(
                "Fused optimizers keep their gradients, so set_to_none must be False"
                + pta_error(ErrCode.VALUE)
            )
        super().zero_grad(set_to_none=False)

    def get_combined_params(self) -> list[torch.Tensor | None]:
        self._bind()
        return self._combined_params

    def get_combined_grads(self) -> list[torch.Tensor | None]:
        self._bind()
        return self._combined_grads

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Returns the norm before clipping."""
        return clip([grads for grads in self.get_combined_grads() if grads is not None], max_norm, norm_type)


def clip(grads: list[torch.Tensor], max_norm: float, norm_type: float = 2) -> torch.Tensor:
    norm = torch.nn.utils.get_total_norm([grad.float() for grad in grads], norm_type)
    for grad in grads:
        grad.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm

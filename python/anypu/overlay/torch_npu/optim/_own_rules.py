"""The fused optimizers that PyTorch lacks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..utils._error_code import ErrCode, pta_error
from ._base import NpuFusedOptimizerBase, clip

Options = dict[str, Any]

_AFTER_WARMUP: dict[str, Callable[[float, float], float]] = {
    "warmup_linear": lambda done, warmup: max((done - 1) / (warmup - 1), 0),
    "warmup_constant": lambda done, warmup: 1,
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0)),
}


class _OwnRule(NpuFusedOptimizerBase):
    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in {"lr", "eps", "e", "weight_decay", "momentum", "alpha"} & defaults.keys():
            if defaults[name] is not None and not defaults[name] >= 0:
                raise ValueError(
                    f"{name} must not be negative, but is {defaults[name]}" + pta_error(ErrCode.VALUE)
                )
        for beta in (*defaults.get("betas", ()), defaults.get("b1", 0), defaults.get("b2", 0)):
            if not 0 <= beta < 1:
                raise ValueError(f"A beta must be from 0 to below 1, not {beta}" + pta_error(ErrCode.VALUE))
        super().__init__(params, defaults)

    def _each(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, Options, Options]]:
        """Each parameter with its gradient, its state, in which this step is counted, and its group."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    state["step"] = state.get("step", 0) + 1
                    yield parameter, parameter.grad, state, group


def _buffer(state: Options, name: str, like: torch.Tensor, start: float = 0) -> torch.Tensor:
    if name not in state:
        state[name] = torch.full_like(like, start)
    return state[name]


def _moments(
    state: Options, grad: torch.Tensor, beta1: float, beta2: float
) -> tuple[torch.Tensor, torch.Tensor]:
    mean = _buffer(state, "exp_avg", grad).lerp_(grad, 1 - beta1)
    return mean, _buffer(state, "exp_avg_sq", grad).mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


class NpuFusedRMSpropTF(_OwnRule):
    """RMSprop as in TensorFlow: the mean square starts at 1, and eps is inside the root."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        flags = {"centered": centered, "decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, **flags
        )

    def _update(self) -> None:
        for parameter, grad, state, group in self._each():
            if group["decoupled_decay"]:
                parameter.mul_(1 - group["weight_decay"])
            else:
                grad = grad.add(parameter, alpha=group["weight_decay"])
            variance = _buffer(state, "square_avg", grad, 1).lerp_(grad.square(), 1 - group["alpha"])
            if group["centered"]:
                variance = (
                    variance - _buffer(state, "grad_avg", grad).lerp_(grad, 1 - group["alpha"]).square()
                )
            update, rate = grad / (variance + group["eps"]).sqrt(), group["lr"]
            if group["momentum"] > 0:
                inside, rate = (rate, 1) if group["lr_in_momentum"] else (1, rate)
                update = (
                    _buffer(state, "momentum_buffer", grad).mul_(group["momentum"]).add_(update, alpha=inside)
                )
            parameter.sub_(update, alpha=rate)


class NpuFusedLamb(_OwnRule):
    """LAMB without bias correction. With `use_global_grad_norm`, gradients are clipped to a norm of 1."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        flags = {"adam": adam, "use_global_grad_norm": use_global_grad_norm}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)

    def _update(self) -> None:
        if self.defaults["use_global_grad_norm"]:
            self.clip_grad_norm_fused_(1)
        for parameter, grad, state, group in self._each():
            mean, square = _moments(state, grad, *group["betas"])
            update = (mean / (square.sqrt() + group["eps"])).add_(parameter, alpha=group["weight_decay"])
            if not group["adam"]:
                size, length = parameter.float().norm().clamp(max=10), update.float().norm()
                update.mul_(torch.where((size == 0) | (length == 0), 1, size / length))
            parameter.sub_(update, alpha=group["lr"])


class NpuFusedBertAdam(_OwnRule):
    """BERT's Adam: no bias correction, clipping for each group and dtype, and a built-in schedule."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        if schedule not in _AFTER_WARMUP or not (warmup == -1 or 0 <= warmup < 1):
            message = (
                f"schedule must be one of {', '.join(_AFTER_WARMUP)}, and warmup -1 or from 0 to below 1"
            )
            raise ValueError(f"{message}, not {schedule!r} and {warmup}" + pta_error(ErrCode.VALUE))
        timing = {"warmup": warmup, "t_total": t_total, "schedule": schedule}
        super().__init__(
            params, lr=lr, b1=b1, b2=b2, e=e, weight_decay=weight_decay, max_grad_norm=max_grad_norm, **timing
        )
        if any(group["lr"] is None for group in self.param_groups):
            raise ValueError("Without lr, each group of parameters needs its own" + pta_error(ErrCode.VALUE))

    def _update(self) -> None:
        for group in self.param_groups:
            grads = [parameter.grad for parameter in group["params"] if parameter.grad is not None]
            for dtype in {grad.dtype for grad in grads} if group["max_grad_norm"] > 0 else ():
                clip([grad for grad in grads if grad.dtype == dtype], group["max_grad_norm"])
        for parameter, grad, state, group in self._each():
            mean, square = _moments(state, grad, group["b1"], group["b2"])
            update = (mean / (square.sqrt() + group["e"])).add_(parameter, alpha=group["weight_decay"])
            factor = 1.0
            if group["t_total"] != -1:
                done, warmup = (state["step"] - 1) / group["t_total"], group["warmup"]
                factor = done / warmup if done < warmup else _AFTER_WARMUP[group["schedule"]](done, warmup)
            parameter.sub_(update, alpha=group["lr"] * factor)


class NpuFusedAdamP(_OwnRule):
    """AdamP (Heo et al., 2021), which takes the radial part out of the updates of scale-invariant weights."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        projection = {"delta": delta, "wd_ratio": wd_ratio}
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, nesterov=nesterov, **projection
        )

    def _update(self) -> None:
        for parameter, grad, state, group in self._each():
            (beta1, beta2), eps = group["betas"], group["eps"]
            mean, square = _moments(state, grad, beta1, beta2)
            direction = grad.lerp(mean, beta1) if group["nesterov"] else mean
            update, decay = (
                direction / ((square / (1 - beta2 ** state["step"])).sqrt() + eps),
                group["weight_decay"],
            )
            # For each output channel, or else for the whole layer.
            for rows in (len(parameter), 1) if parameter.dim() > 1 else ():
                weights = parameter.reshape(rows, -1)
                cosines = torch.cosine_similarity(grad.reshape(rows, -1), weights, eps=eps)
                if cosines.abs().max() < group["delta"] / math.sqrt(weights.size(1)):
                    radial = weights / (weights.norm(dim=1, keepdim=True) + eps)
                    update -= (radial * (radial * update.reshape(rows, -1)).sum(1, keepdim=True)).view_as(
                        update
                    )
                    decay *= group["wd_ratio"]
                    break
            parameter.mul_(1 - group["lr"] * decay).sub_(
                update, alpha=group["lr"] / (1 - beta1 ** state["step"])
            )

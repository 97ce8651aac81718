"""Lets a compiled backward pass draw again what its forward pass drew, as checkpointing needs."""

import functools
from types import ModuleType
from typing import Any

import torch

from .patching import Patch


def _npu_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """None for another device, and in a trace that records calls."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    places = (kwargs.get("device"), *(each.device for each in args if isinstance(each, torch.Tensor)), *args)
    device = next((each for each in places if isinstance(each, torch.device)), None)
    return device if device and device.type == "npu" and get_proxy_mode() is None else None


def _repeat_draws(prims: ModuleType) -> None:
    from torch._guards import active_fake_mode

    from torch_npu import npu

    saving, restoring = type(prims.run_and_save_rng_state), type(prims.run_with_rng_state)
    save, restore = saving.__call__, restoring.__call__

    @functools.wraps(save)
    def run_and_save(self: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (device := _npu_of(args, kwargs)) is None:
            return save(self, op, *args, **kwargs)
        # The graph expects a state of the CPU's size, so the device's goes at the start of one.
        state = torch.get_rng_state()
        if not active_fake_mode():
            own = npu.get_rng_state(device)
            state[: len(own)] = own
        return state, op(*args, **kwargs)

    @functools.wraps(restore)
    def run_with(self: Any, state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (device := _npu_of(args, kwargs)) is None or active_fake_mode():
            return restore(self, state, op, *args, **kwargs)
        present = npu.get_rng_state(device)
        npu.set_rng_state(state[: len(present)].cpu(), device)
        try:
            return op(*args, **kwargs)
        finally:
            npu.set_rng_state(present, device)

    saving.__call__, restoring.__call__ = run_and_save, run_with


REPEAT_DRAWS = Patch(
    "torch._prims.rng_prims",
    "run_and_save_rng_state run_with_rng_state",
    "A compiled checkpoint saves and restores the generator only of the devices on a fixed list.",
    _repeat_draws,
)

"""Checks the matrix products in a model's forward passes."""

from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ._check_matmul import check_matmul

_PRODUCTS = {getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("matmul", "mm", "bmm")}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _is_checkable(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.dtype in _FLOATS and value.layout == torch.strided


class CheckedProducts(TorchFunctionMode):
    """Counts products and faults from its creation until `stop`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.products = self.faults = 0

        def enter(module: torch.nn.Module, *_: Any) -> None:
            if module is model:
                self.__enter__()

        def leave(module: torch.nn.Module, *_: Any) -> None:
            if module is model:
                self.__exit__(None, None, None)

        # Global hooks, since a model's own would be copied and pickled with it.
        self._hooks = [
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        linear = func is torch.nn.functional.linear and not kwargs and all(bias is None for bias in args[2:])
        if (linear or func in _PRODUCTS) and len(args) >= 2 and all(map(_is_checkable, (*args[:2], result))):
            self.products += 1
            self.faults += not check_matmul(args[0], args[1].t() if linear else args[1], result).ok
        return result

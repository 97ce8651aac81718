"""The names that the vendor adds to PyTorch's own modules."""

import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _operators
from .utils._error_code import ErrCode, pta_error


def _moved(name: str) -> Callable[..., None]:
    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(f"torch.{name} is gone; use torch_npu.{name}." + pta_error(ErrCode.NOT_SUPPORT))

    return refuse


def _deprecated(module: str, name: str) -> Callable[..., Any]:
    def alias(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(f"This alias is deprecated; use {module}.{name}.", stacklevel=2)
        return getattr(importlib.import_module(module), name)(*args, **kwargs)

    return alias


def npugraph_mark_step_begin() -> None:
    """A hint without effect: the outputs of a replayed graph are always copied out."""


def add_to(torch: ModuleType) -> None:
    vars(torch).update({name: _moved(name) for name in _operators.names() if name.startswith("npu_")})
    torch.nn.DropoutWithByteMask = _deprecated("torch_npu.contrib.module", "DropoutWithByteMask")
    torch.nn.functional.dropout_with_byte_mask = _deprecated(
        "torch_npu.contrib.function", "dropout_with_byte_mask"
    )
    torch.compiler.npugraph_mark_step_begin = npugraph_mark_step_begin

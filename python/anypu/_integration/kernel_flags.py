"""Makes PyTorch's process-wide switches wait for queued work, which would otherwise run under the new value.

See Note [Global flags] in src/npu/kernels/global_flags.h.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._native import C
from .._torch_compat import HAS_PRECISION_SWITCHES
from .patching import Patch


def _has_determinism(mode: bool, *, warn_only: bool = False) -> bool:
    current = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    return current == (mode, warn_only)


def _has_precision(backend: str, operation: str, precision: str, **form: bool) -> bool:
    return torch._C._get_fp32_precision_getter(backend, operation, **form) == precision


def _has_value_of(getter: str) -> Callable[[object], bool]:
    return lambda value: getattr(torch._C, getter)() == value


# Each setter, with whether its arguments would change nothing. Libraries often restore unchanged flags.
_SETTERS: dict[str, Callable[..., bool]] = {
    "_set_default_dtype": lambda dtype: torch.get_default_dtype() == dtype,
    "_set_default_tensor_type": lambda _: False,
    "_set_deterministic_algorithms": _has_determinism,
    "_set_float32_matmul_precision": lambda _: False,
    **({"_set_fp32_precision_setter": _has_precision} if HAS_PRECISION_SWITCHES else {}),
    **{
        f"_set_{flag}": _has_value_of(f"_get_{flag}")
        for flag in (
            "mkldnn_enabled",
            "mkldnn_deterministic",
            "nnpack_enabled",
            "cudnn_enabled",
            "cudnn_deterministic",
        )
    },
}


def _waiting(setter: Callable[..., None], changes_nothing: Callable[..., bool]) -> Callable[..., None]:
    @functools.wraps(setter)
    def set_flag(*args: Any, **kwargs: Any) -> None:
        if not changes_nothing(*args, **kwargs):
            C.npu.drain()
        setter(*args, **kwargs)

    return set_flag


def _wait_in_setters(module: ModuleType) -> None:
    for name, changes_nothing in _SETTERS.items():
        setattr(module._C, name, _waiting(getattr(module._C, name), changes_nothing))


def _wait_in_properties(backends: ModuleType) -> None:
    backends.ContextProp.__set__ = _waiting(
        backends.ContextProp.__set__, lambda prop, _, value: prop.getter() == value
    )


FLAG_PATCHES = [
    Patch(
        "torch",
        " ".join(f"_C.{name}" for name in _SETTERS),
        "Kernels read the default dtype and other switches when they run, and all threads share those.",
        _wait_in_setters,
    ),
    Patch(
        "torch.backends",
        "ContextProp.__set__",
        "The properties of torch.backends keep the setters that they were made with.",
        _wait_in_properties,
    ),
]

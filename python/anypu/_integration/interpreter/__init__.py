"""Runs users' Triton kernels on `npu`, over the interpreter of PyPI's `triton`.

Kernels stay Triton's own objects. A launch of one rewrites its syntax tree once, so that each call and
operator reaches Triton's type rules with a builder that computes in NumPy.
"""

import functools
import importlib
import importlib.util
import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from torch_npu.utils._error_code import unsupported

SERIES = "3.7"


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _has_npu_tensor(values: Any) -> bool:
    return any(
        _has_npu_tensor(value)
        if isinstance(value, tuple)
        else getattr(getattr(getattr(value, "base", value), "device", None), "type", None) == "npu"
        for value in values
    )


def _take_launches(kernel_class: Any, *, needs_npu_tensor: bool) -> None:
    original, launch = kernel_class.run, _load("launch").launch
    untraced = torch._disable_dynamo(launch)

    @functools.wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if needs_npu_tensor and not _has_npu_tensor((*args, *kwargs.values())):
            return original(self, *args, **kwargs)
        # The wrapper would import Dynamo.
        return (untraced if "torch._dynamo" in sys.modules else launch)(self, *args, **kwargs)

    kernel_class.run = run


def _explain_launches(kernel_class: Any, version: str) -> None:
    original = kernel_class.run

    @functools.wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_npu_tensor((*args, *kwargs.values())):
            why = (
                f"it takes NumPy and triton {SERIES}, and this is {version}. Install anypu's extra `triton`."
            )
            raise unsupported("A Triton kernel on npu", why)
        return original(self, *args, **kwargs)

    kernel_class.run = run


def _define_without_a_driver(tuner_class: Any) -> None:
    """An old `autotune` asks a driver for its timer at once, so a module of kernels could not load."""
    original = tuner_class.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, do_bench: Any = None, **kwargs: Any) -> None:
        original(
            self, *args, do_bench=do_bench or importlib.import_module("triton.testing").do_bench, **kwargs
        )

    if "do_bench" in inspect.signature(original).parameters:
        tuner_class.__init__ = initialize


def attach(triton: Any) -> None:
    if "ascend" in triton.backends.backends:
        return
    if not triton.__version__.startswith(f"{SERIES}.") or importlib.util.find_spec("numpy") is None:
        for kernel_class in (triton.JITFunction, triton.runtime.Autotuner):
            _explain_launches(kernel_class, triton.__version__)
        _define_without_a_driver(triton.runtime.Autotuner)
        return
    _load("driver").register()
    triton.language.extra.cann = sys.modules["triton.language.extra.cann"] = _load("cann")
    for name in ("extension", "libdevice"):
        sys.modules[f"triton.language.extra.cann.{name}"] = _load(f"cann.{name}")
    triton.language.math.tanh = _load("cann.libdevice").tanh
    _take_launches(triton.JITFunction, needs_npu_tensor=False)
    # What TRITON_INTERPRET=1 makes of a kernel. On CPU tensors it stays Triton's to run.
    _take_launches(triton.runtime.interpreter.InterpretedFunction, needs_npu_tensor=True)

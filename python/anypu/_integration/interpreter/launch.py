"""Binds a launch's arguments at the call, and hands its programs to the stream."""

import functools
import inspect
import itertools
import linecache
import math
import operator
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction, KernelParam, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from anypu._native import C

from .builder import adapt_triton, pointer_into, program, semantic
from .calls import prepare
from .floats import encode
from .rewriting import PREFIX

# Such a launch runs on the calling thread if its stream is idle, which spares passing the GIL to and fro.
_MOST_PROGRAMS_OF_A_TINY_LAUNCH = 64
_Tensors = list[tuple[str, torch.Tensor]]
_pointer_types: dict[tuple[int, Any], tuple[tl.pointer_type, tl.pointer_type]] = {}


class _Kernel(NamedTuple):
    function: Callable[..., Any]
    # Takes a launch's arguments, and gives them all by name.
    bind: Callable[..., dict[str, Any]]
    parameters: dict[str, KernelParam]
    native: Any


def _kernel_of(jitted: Any) -> _Kernel:
    if (known := vars(jitted).get(PREFIX + "kernel")) is not None:
        return known
    adapt_triton()
    declared = inspect.signature(jitted.fn).parameters
    # Several times quicker than Signature.bind. What is left over are options for the card's compiler.
    names = ", ".join(declared)
    bind = eval(f"lambda {names}{', ' * bool(names)}**_: dict({', '.join(f'{n}={n}' for n in declared)})", {})
    bind.__defaults__, bind.__qualname__ = jitted.fn.__defaults__, jitted.fn.__name__
    parameters = {name: KernelParam(0, each, False, False) for name, each in declared.items()}
    kernel = _Kernel(prepare(jitted), bind, parameters, C.npu.InterpretedKernel(jitted.fn.__name__))
    vars(jitted)[PREFIX + "kernel"] = kernel
    return kernel


def _pointer(name: str, value: Any, tensors: _Tensors) -> tl.tensor:
    key = len(tensors), value.dtype
    if key not in _pointer_types:
        kind = tl.str_to_ty(mangle_type(value), None)
        _pointer_types[key] = pointer_into(len(tensors), kind.element_ty), kind
    tagged, kind = _pointer_types[key]
    tensors.append((name, value.base if isinstance(value, TensorWrapper) else value))
    return tl.tensor(TensorHandle(np.array([value.data_ptr()], np.uint64), tagged), kind)


def _argument(name: str, value: Any, tensors: _Tensors, annotation: str = "") -> Any:
    """What the kernel sees, which holds no tensor of PyTorch's. Those are added to the list."""
    if isinstance(value, torch.Tensor | TensorWrapper):
        return _pointer(name, value, tensors)
    if isinstance(value, int | float):
        dtype = tl.float32 if isinstance(value, float) else semantic.to_tensor_type(value)
        if annotation and not annotation.startswith("*"):
            dtype = tl.str_to_ty(annotation, None)
        elif dtype is tl.uint32:
            dtype = tl.int64
        return tl.tensor(TensorHandle(encode(np.array([value]), dtype), dtype), dtype)
    if isinstance(value, tuple):
        items = [_argument(f"{name}[{index}]", item, tensors) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, TensorDescriptor):
        shape, strides = (_argument(name, tuple(each), tensors) for each in (value.shape, value.strides[:-1]))
        block = [tl.constexpr(size) for size in value.block_shape]
        base = _pointer(name, value.base, tensors)
        return semantic.make_tensor_descriptor(base, shape, [*strides, tl.constexpr(1)], block, value.padding)
    if value is None or isinstance(value, str | tl.constexpr | tl.dtype | triton.KernelInterface):
        return value
    raise TypeError(f"a Triton kernel cannot take {type(value).__name__} as its argument {name!r}")


def _describe(error: BaseException) -> str:
    """With the kernel's lines, innermost first. Triton's own are left out."""
    text = f"{type(error).__name__} in program {program.index}: {error}"
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        is_kernel = any(name.startswith(PREFIX) for name in code.co_freevars) and code.co_name != "<lambda>"
        if is_kernel and not frame.f_globals.get("__name__", "").startswith("triton."):
            source = linecache.getline(code.co_filename, number).strip()
            text += f"\n  at {code.co_filename}:{number} in {code.co_name}: {source}"
    return text


def _run_programs(call: Callable[[], None], grid: tuple[int, ...], debug: bool, memory: Any) -> str | None:
    program.memory, program.grid, program.debug = memory, grid, debug
    try:
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                program.index = x, y, z
                call()
    except Exception as error:
        return _describe(error)
    except BaseException as error:
        program.interruption = error
        return _describe(error)
    finally:
        program.memory = None
    return None


def launch(jitted: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    kernel = _kernel_of(jitted)
    for hook in jitted.pre_run_hooks:
        hook(*args, **kwargs)
    given = kernel.bind(*args, **kwargs)
    if warmup:
        return
    sizes = tuple(map(operator.index, grid(given) if callable(grid) else grid))
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"a grid has one to three sizes, none of them negative, and not {sizes}")

    tensors: _Tensors = []
    arguments = []
    for name, value in given.items():
        parameter = kernel.parameters[name]
        if isinstance(value, JITFunction):
            prepare(value)
        is_constant = parameter.is_constexpr
        arguments.append(value if is_constant else _argument(name, value, tensors, parameter.annotation_type))
    debug = bool(kwargs.get("debug", getattr(jitted, "debug", None)) or triton.knobs.runtime.debug)
    call = functools.partial(kernel.function, *arguments)
    programs = functools.partial(_run_programs, call, (*sizes, 1, 1)[:3], debug)
    try:
        kernel.native.launch(tensors, programs, math.prod(sizes) <= _MOST_PROGRAMS_OF_A_TINY_LAUNCH)
    finally:
        # Ctrl-C, or a signal handler's exit, must not wait for a synchronization.
        if interruption := vars(program).pop("interruption", None):
            raise interruption

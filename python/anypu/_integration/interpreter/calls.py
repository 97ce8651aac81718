"""Decides what a call within a kernel runs, as Triton's compiler does."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from . import functions, operators, reductions
from .builder import semantic
from .cann import extension, libdevice
from .operators import plain
from .rewriting import rewrite

_KERNEL_TYPES = (JITFunction, InterpretedFunction)
_Function = Callable[..., Any]


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    return reductions.reduce(input, axis, callee(combine_fn), keep_dims)


def _reduce_with_indices(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    return reductions.reduce_with_indices(input, axis, callee(combine_fn), keep_dims)


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    return reductions.scan(input, axis, callee(combine_fn), reverse)


def _sort(x: Any, dim: Any = None, descending: Any = False) -> Any:
    return extension.sort(x, -1 if plain(dim) is None else dim, descending)


_REPLACED: dict[str, _Function] = {
    **functions.MATH,
    **functions.ARITHMETIC,
    "where": operators.where,
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy", "condition"), functions.hinted),
    "load": functions.load,
    "store": functions.store,
    "cast": functions.cast,
    "range": functions.loop_range,
    "static_range": functions.static_range,
    "static_assert": functions.static_assert,
    "device_assert": functions.device_assert,
    "static_print": print,
    "reduce": _reduce,
    "associative_scan": _scan,
    "sort": _sort,
}
_METHODS = _REPLACED | {"to": functions.cast} | extension.METHODS
# By identity, since hashing a kernel parses it. Each entry keeps its key alive.
_callees: dict[int, tuple[Any, Any]] = {
    id(called): (called, instead)
    for called, instead in [
        *((getattr(tl, name), instead) for name, instead in _REPLACED.items()),
        (tl.core._reduce_with_indices, _reduce_with_indices),
        (range, functions.loop_range),
        (min, functions.extreme(min, functions.ARITHMETIC["minimum"])),
        (max, functions.extreme(max, functions.ARITHMETIC["maximum"])),
        (print, functools.partial(tl.device_print, _semantic=semantic)),
        (float, lambda value: float(plain(value))),
        (int, lambda value: int(plain(value))),
    ]
}


def _resolve(called: Any) -> _Function:
    if isinstance(called, _KERNEL_TYPES):
        return rewrite(called.fn, _HELPERS)
    if called.__module__ == "triton.language.extra.libdevice":
        return getattr(libdevice, called.__name__)
    takes_semantic = tl.core.is_builtin(called) or "_semantic" in inspect.signature(called).parameters
    return functools.partial(called, _semantic=semantic) if takes_semantic else called


def callee(called: Any) -> _Function:
    if (known := _callees.get(id(called))) is not None:
        return known[1]
    if type(called) is tl.constexpr:
        return callee(called.value)
    if type(called) is MethodType:
        return MethodType(callee(called.__func__), called.__self__)
    if not isinstance(called, (FunctionType, *_KERNEL_TYPES)):
        return called
    return _callees.setdefault(id(called), (called, _resolve(called)))[1]


def _method(owner: Any, name: str) -> _Function:
    if name == "to" and isinstance(plain(owner), (int, float)):
        owner = semantic.to_tensor(owner)
    if type(owner) is tl.tensor:
        return MethodType(_METHODS.get(name) or callee(getattr(tl.tensor, name)), owner)
    return callee(getattr(plain(owner), name))


_HELPERS: dict[str, Any] = {
    **operators.BINARY,
    **{name: getattr(operators, name) for name in ("negative", "inverse", "negation", "truth", "junction")},
    **{name: getattr(operators, name) for name in ("subscript", "attribute", "assigned")},
    "assert": functions.device_assert,
    "callee": callee,
    "method": _method,
}


def prepare(kernel: Any) -> _Function:
    """Rewrites the kernel and those that it names, here and now.

    Python 3.11 may fail if one thread parses while another does, so a stream's thread should not have to.
    """
    is_new = id(kernel) not in _callees
    function = callee(kernel)
    if is_new:
        source = kernel.fn
        names = source.__code__.co_names
        named = [source.__globals__.get(name) for name in names]
        named += inspect.getclosurevars(source).nonlocals.values()
        modules = [tl.standard, *filter(inspect.ismodule, named)]
        for value in (*named, *(vars(module).get(name) for module in modules for name in names)):
            if isinstance(value, _KERNEL_TYPES):
                prepare(value)
    return function

"""The functions of Triton's language that need its compiler, or that take more in Triton-Ascend."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl

from .builder import (
    block_of,
    handle_of,
    load_lanes,
    numbers_of,
    program,
    semantic,
    shape_of,
    store_lanes,
    tensor_of,
    through_torch,
)
from .floats import Array, storage_of
from .operators import BINARY, assigned, plain, with_shortcuts

# Triton's rules allow every conversion among these.
_USUAL_TYPES = {"int32", "uint32", "int64", "uint64", "fp16", "bf16", "fp32"}


class StaticAssertionError(AssertionError):
    pass


def elementwise(compute: Callable[..., Array], result: tl.dtype | None = None) -> Callable[..., tl.tensor]:
    """A function of floats of any width, which gives its operands' type unless another is named."""

    def apply(*operands: Any) -> tl.tensor:
        tensors = [semantic.to_tensor(each) for each in operands[:1]]
        if len(operands) != 1:
            first, second = map(plain, operands)
            tensors = list(semantic.binary_op_type_checking_impl(first, second))
        if not tensors[0].dtype.is_floating():
            raise ValueError(f"Expected a floating dtype but got {tensors[0].dtype}")
        dtype = result or tensors[0].dtype
        handle = handle_of(compute(*(numbers_of(each.handle) for each in tensors)), dtype)
        return tl.tensor(handle, tensors[0].type.with_element_ty(dtype) if result else tensors[0].type)

    return apply


MATH = {
    **{name: elementwise(getattr(np, name)) for name in "exp exp2 log log2 cos sin sqrt floor ceil".split()},  # noqa: SIM905
    "sqrt_rn": elementwise(np.sqrt),
    "rsqrt": elementwise(lambda x: 1 / np.sqrt(x)),
    "div_rn": elementwise(np.divide),
    "erf": elementwise(through_torch(torch.erf)),
}


def _extreme_by_element(builtin: Callable[..., tl.tensor], compute: np.ufunc) -> Callable[..., tl.tensor]:
    by_rules = functools.partial(builtin, _semantic=semantic)
    usual = with_shortcuts(builtin.__name__, compute, by_rules)
    return lambda x, y, propagate_nan=None: (
        usual(x, y) if propagate_nan is None else by_rules(x, y, propagate_nan)
    )


def _spelled_out(name: str) -> Callable[..., Any]:
    return lambda x, y, sanitize_overflow=True: BINARY[name](x if type(y) is tl.tensor else assigned(x), y)


def _high_word(x: Any, y: Any) -> tl.tensor:
    """Random numbers spend most of their time here."""
    x, y = assigned(x), assigned(y)
    if x.dtype.name == y.dtype.name == "uint32":
        product = x.handle.data.astype(np.uint64) * y.handle.data
        wider = max(x, y, key=lambda each: len(shape_of(each)))
        if product.shape == wider.handle.data.shape:
            return tl.tensor(handle_of(product >> 32, tl.uint32), wider.type)
    return tl.umulhi(x, y, _semantic=semantic)


ARITHMETIC = {
    "umulhi": _high_word,
    "minimum": _extreme_by_element(tl.minimum, np.fmin),
    "maximum": _extreme_by_element(tl.maximum, np.fmax),
    **{name: _spelled_out(name) for name in ("add", "sub", "mul")},
}


def as_int(value: Any) -> int:
    value = plain(value)
    return (value.handle.data.item() if type(value) is tl.tensor else value).__index__()


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(as_int(start), as_int(end), 1 if step is None else as_int(step))


def loop_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[tl.tensor]:
    """As in compiled code, the index is a tensor of the bounds' widest type."""
    dtype = tl.int32
    for bound in (arg1, arg2, step):
        if bound is not None and (other := semantic.to_tensor(bound).dtype) is not dtype:
            dtype = semantic.integer_promote_impl(dtype, other)
    storage = storage_of(dtype)
    return (tensor_of(np.array(index, storage), dtype) for index in static_range(arg1, arg2, step))


def static_assert(cond: Any, msg: str = "") -> None:
    if not (cond.handle.data.all() if type(cond) is tl.tensor else cond):
        raise StaticAssertionError(msg)


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    if program.debug:
        fails = semantic.to_tensor(cond).handle.data == 0
        if (fails if mask is None else fails & semantic.to_tensor(mask).handle.data).any():
            raise AssertionError(plain(msg))


def hinted(input: Any, values: Any = None, disable_licm: bool = False) -> Any:
    return input


def extreme(in_python: Callable[..., Any], by_element: Callable[..., tl.tensor]) -> Callable[..., Any]:
    """Python's `min` or `max`."""

    def apply(first: Any, *others: Any) -> Any:
        if not any(type(each) is tl.tensor for each in (first, *others)):
            return in_python(*map(plain, (first, *others)))
        for other in others:
            first = by_element(first, other)
        return first

    return apply


def _converted(value: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    source = value.dtype
    if source is dtype:
        return value
    if type(source) is type(dtype) is tl.dtype and source.name in _USUAL_TYPES and dtype.name in _USUAL_TYPES:
        return tl.tensor(handle_of(numbers_of(value.handle), dtype), block_of(dtype, shape_of(value)))
    return semantic.cast(value, dtype)


def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: Any = None,
    bitcast: Any = False,
    overflow_mode: Any = None,
) -> tl.tensor:
    if type(input) is tl.tensor and not (fp_downcast_rounding or bitcast or overflow_mode):
        return _converted(input, plain(dtype))
    input, dtype, overflow_mode = semantic.to_tensor(input), plain(dtype), plain(overflow_mode)
    if overflow_mode not in (None, "trunc", "saturate"):
        raise ValueError(f"overflow_mode must be 'trunc' or 'saturate', not {overflow_mode!r}")
    if bitcast:
        return semantic.bitcast(input, dtype)
    if overflow_mode == "saturate" and dtype.is_int():
        numbers = numbers_of(input.handle)
        low, high = dtype.get_int_min_value(), dtype.get_int_max_value()
        converted = np.where(
            numbers <= low, low, np.where(numbers >= high, high, numbers.astype(storage_of(dtype)))
        )
        return tl.tensor(handle_of(converted, dtype), input.type.with_element_ty(dtype))
    return semantic.cast(input, dtype, plain(fp_downcast_rounding))


def _is_simple(pointer: Any, *operands: Any) -> bool:
    """Whether an access needs none of Triton's checks, and no broadcast but a scalar's."""
    if type(pointer) is not tl.tensor or type(pointer.dtype) is not tl.pointer_type:
        return False
    element = pointer.dtype.element_ty
    if type(element) is not tl.dtype or element.name == "int1" or pointer.dtype.const:
        return False
    shapes = ((), shape_of(pointer))
    return all(each is None or (type(each) is tl.tensor and shape_of(each) in shapes) for each in operands)


def load(
    pointer: Any, mask: Any = None, other: Any = None, *rest: Any, care_padding: Any = True, **named: Any
) -> Any:
    mask, other = assigned(mask), assigned(other)
    is_masked = type(mask) is tl.tensor and mask.dtype.name == "int1"
    if rest or named or not (is_masked or mask is other is None) or not _is_simple(pointer, mask, other):
        return tl.load(pointer, mask, other, *rest, **named, _semantic=semantic)
    element = pointer.dtype.element_ty
    padding = None if other is None else _converted(other, element).handle.data
    handle = load_lanes(pointer.handle, mask.handle.data if is_masked else None, padding)
    return tl.tensor(handle, block_of(element, shape_of(pointer)))


def store(pointer: Any, value: Any, mask: Any = None, *rest: Any, **named: Any) -> None:
    value, mask = assigned(value), assigned(mask)
    is_masked = type(mask) is tl.tensor and mask.dtype.name == "int1"
    if rest or named or not (is_masked or mask is None) or not _is_simple(pointer, value, mask):
        tl.store(pointer, value, mask, *rest, **named, _semantic=semantic)
        return
    data = _converted(value, pointer.dtype.element_ty).handle.data
    store_lanes(pointer.handle, mask.handle.data if is_masked else None, data)

"""Python's operators within a kernel.

Triton's type rules take many times longer than NumPy's arithmetic. So they run once for each pair of
operand types, and later operands of those types go straight to NumPy.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from .builder import semantic, shape_of, tensor_of
from .floats import HELD_AS_BITS, Array, storage_of


class NotScalarError(ValueError):
    pass


def plain(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def _divide_towards_zero(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _kind_of(value: Any) -> Any:
    """All that the type rules depend on. None for numbers so large or small that their type is another."""
    kind = type(value)
    if kind is tl.tensor:
        return value.type.name
    if kind is int:
        return (int, value < 0) if -(2**31) <= value < 2**31 else None
    return float if kind is float and not (0 < abs(value) < 1e-37 or 1e38 < abs(value) < np.inf) else None


def _learn(name: str, compute: Any, a: Any, b: Any, result: tl.tensor) -> Callable[[Any, Any], Any] | None:
    kind, dtype = result.type, result.dtype
    dtypes = [each.dtype for each in (a, b) if type(each) is tl.tensor]
    if dtype.is_ptr():
        return _pointer_step(kind) if name == "add" and type(a) is tl.tensor and a.dtype.is_ptr() else None
    common = dtype
    if name in _COMPARISONS:
        common = semantic.binary_op_type_checking_impl(semantic.to_tensor(a), semantic.to_tensor(b))[0].dtype
    if any(each.is_ptr() or each.name in HELD_AS_BITS for each in (common, *dtypes)):
        return None
    # A number may not fit a narrow integer, which the rules must say.
    is_narrow = any(each.is_int() and each.int_bitwidth < 32 for each in dtypes)
    if is_narrow and (len(dtypes) < 2 or name not in ("and", "or", "xor")):
        return None
    storage = storage_of(common)

    def shortcut(a: Any, b: Any) -> tl.tensor:
        left = (
            a.handle.data.astype(storage, copy=False) if type(a) is tl.tensor else np.array(a).astype(storage)
        )
        right = (
            b.handle.data.astype(storage, copy=False) if type(b) is tl.tensor else np.array(b).astype(storage)
        )
        return tl.tensor(TensorHandle(compute(left, right), dtype), kind)

    return shortcut


def _pointer_step(kind: tl.dtype) -> Callable[[Any, Any], tl.tensor]:
    size = max(1, kind.scalar.element_ty.primitive_bitwidth // 8)

    def shortcut(pointer: tl.tensor, step: Any) -> tl.tensor:
        offset = step.handle.data.astype(np.uint64) * size if type(step) is tl.tensor else step * size % 2**64
        return tl.tensor(TensorHandle(pointer.handle.data + offset, pointer.handle.dtype), kind)

    return shortcut


def _binary(name: str, compute: Any) -> Callable[[Any, Any], Any]:
    in_python = getattr(operator, f"__{name}__")
    forward, reflected = getattr(tl.tensor, f"__{name}__"), getattr(tl.tensor, f"__r{name}__")
    shortcuts: dict[tuple[Any, Any], Callable[[Any, Any], Any] | None] = {}

    def apply(a: Any, b: Any) -> Any:
        if type(a) is not tl.tensor:
            a = plain(a)
            if type(b) is not tl.tensor:
                return in_python(a, plain(b))
        elif type(b) is tl.constexpr:
            b = b.value
        kinds = _kind_of(a), _kind_of(b)
        if shortcut := shortcuts.get(kinds):
            return shortcut(a, b)
        if name in ("eq", "ne") and (a is None or b is None):
            return name == "ne"
        if type(a) is tl.tensor:
            result = forward(a, b, _semantic=semantic)
        else:
            result = reflected(b, a, _semantic=semantic)
        if kinds not in shortcuts and None not in kinds:
            shortcuts[kinds] = _learn(name, compute, a, b, result)
        return result

    return apply


_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": _divide_towards_zero,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
BINARY = {name: _binary(name, compute) for name, compute in (_ARITHMETIC | _COMPARISONS).items()}


def negative(value: Any) -> Any:
    return semantic.minus(value) if type(value) is tl.tensor else -plain(value)


def inverse(value: Any) -> Any:
    return semantic.invert(value) if type(value) is tl.tensor else ~plain(value)


def _as_mask(value: tl.tensor) -> tl.tensor:
    return semantic.cast(value, tl.int1)


def negation(value: Any) -> Any:
    return semantic.invert(_as_mask(value)) if type(value) is tl.tensor else not value


def truth(value: Any) -> bool:
    if type(value) is not tl.tensor:
        return bool(value)
    if value.handle.data.size != 1:
        raise NotScalarError("Boolean value of Tensor with more than one value is ambiguous")
    return bool(_as_mask(value).handle.data.item())


def junction(name: str, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`. As in the compiler, a constant cuts it short, and tensors combine by element."""
    combined = value = None
    for operand in operands:
        value = operand()
        if type(value) is tl.tensor:
            combined = value if combined is None else BINARY[name](_as_mask(combined), _as_mask(value))
        elif bool(value) == (name == "or"):
            return value
    return value if combined is None else combined


def subscript(value: Any, index: Any) -> Any:
    if type(value) is not tl.tensor:
        return plain(value)[plain(index)]
    parts = index if isinstance(index, tuple) else (index,)
    if not shape_of(value) or not all(part is None or part == slice(None) for part in parts):
        return value.__getitem__(list(parts), _semantic=semantic)
    return tensor_of(value.handle.data[parts], value.handle.dtype)


def attribute(value: Any, name: str) -> Any:
    """The two that a kernel may read and that Python would not find."""
    if name == "T" and type(value) is tl.tensor:
        return semantic.permute(value, (1, 0))
    return value if name == "value" and isinstance(value, int | float | str) else getattr(value, name)


def assigned(value: Any) -> Any:
    """A number becomes a tensor once it has a name."""
    value = plain(value)
    return semantic.to_tensor(value) if isinstance(value, int | float) else value

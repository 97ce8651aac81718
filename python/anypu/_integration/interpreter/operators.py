"""Python's operators within a kernel.

Triton's type rules take many times longer than NumPy's arithmetic. So they run once for each pair of
operand types, and later operands of those types go straight to NumPy.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from .builder import semantic, shape_of, tensor_of
from .floats import HELD_AS_BITS, Array, storage_of

_Binary = Callable[[Any, Any], Any]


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
        return (int, value >> 31) if -(2**31) <= value < 2**32 else None
    return float if kind is float and not (0 < abs(value) < 1e-37 or 1e38 < abs(value) < np.inf) else None


def _array_of(value: Any, storage: np.dtype[Any]) -> Array:
    return (value.handle.data if type(value) is tl.tensor else np.array(value)).astype(storage, copy=False)


def _suits_numpy(common: tl.dtype, a: Any, b: Any) -> bool:
    dtypes = [each.dtype for each in (a, b) if type(each) is tl.tensor]
    if any(each.is_ptr() or each.name in HELD_AS_BITS for each in (common, *dtypes)):
        return False
    # A number may not fit a narrow integer, which the rules must say.
    return len(dtypes) == 2 or not any(each.is_int() and each.int_bitwidth < 32 for each in dtypes)


def _learn(name: str, compute: Any, a: Any, b: Any, result: tl.tensor) -> _Binary | None:
    kind, dtype = result.type, result.dtype
    if dtype.is_ptr():
        return _pointer_step(kind) if name == "add" and type(a) is tl.tensor and a.dtype.is_ptr() else None
    common = dtype
    if name in _COMPARISONS:
        common = semantic.binary_op_type_checking_impl(semantic.to_tensor(a), semantic.to_tensor(b))[0].dtype
    if not _suits_numpy(common, a, b) or (common.is_bool() and name not in ("and", "or", "xor")):
        return None
    # Mixed integers divide in their common type, which the result does not show.
    if name == "truediv" and all(type(each) is tl.tensor and each.dtype.is_int() for each in (a, b)):
        return None
    storage = storage_of(common)
    if type(a) is type(b) is tl.tensor and a.dtype == b.dtype == common:
        return lambda a, b: tl.tensor(TensorHandle(compute(a.handle.data, b.handle.data), dtype), kind)
    return lambda a, b: tl.tensor(
        TensorHandle(compute(_array_of(a, storage), _array_of(b, storage)), dtype), kind
    )


def _pointer_step(kind: tl.dtype) -> Callable[[Any, Any], tl.tensor]:
    size = max(1, kind.scalar.element_ty.primitive_bitwidth // 8)

    def shortcut(pointer: tl.tensor, step: Any) -> tl.tensor:
        offset = step.handle.data.astype(np.uint64) * size if type(step) is tl.tensor else step * size % 2**64
        return tl.tensor(TensorHandle(pointer.handle.data + offset, pointer.handle.dtype), kind)

    return shortcut


def with_shortcuts(name: str, compute: Any, by_rules: _Binary, in_python: _Binary | None = None) -> _Binary:
    """`compute` does to arrays of one type what `by_rules` does to tensors."""
    shortcuts: dict[tuple[Any, Any], _Binary | None] = {}

    def apply(a: Any, b: Any) -> Any:
        if type(a) is not tl.tensor:
            a = plain(a)
            if type(b) is not tl.tensor:
                return (in_python or by_rules)(a, plain(b))
        elif type(b) is tl.constexpr:
            b = b.value
        kinds = (
            a.type.name if type(a) is tl.tensor else _kind_of(a),
            b.type.name if type(b) is tl.tensor else _kind_of(b),
        )
        if shortcut := shortcuts.get(kinds):
            return shortcut(a, b)
        result = by_rules(a, b)
        if kinds not in shortcuts and None not in kinds:
            shortcuts[kinds] = _learn(name, compute, a, b, result)
        return result

    return apply


def _binary(name: str, compute: Any) -> _Binary:
    forward, reflected = getattr(tl.tensor, f"__{name}__"), getattr(tl.tensor, f"__r{name}__")

    def by_rules(a: Any, b: Any) -> Any:
        if name in ("eq", "ne") and (a is None or b is None):
            return name == "ne"
        if type(a) is tl.tensor:
            return forward(a, b, _semantic=semantic)
        return reflected(b, a, _semantic=semantic)

    return with_shortcuts(name, compute, by_rules, getattr(operator, f"__{name}__"))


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


_selections: dict[tuple[Any, ...], tl.dtype] = {}


def where(condition: Any, x: Any, y: Any) -> tl.tensor:
    x, y = plain(x), plain(y)
    kinds = _kind_of(condition), _kind_of(x), _kind_of(y)
    if (kind := _selections.get(kinds)) is not None:
        storage = storage_of(kind)
        chosen = np.where(condition.handle.data, _array_of(x, storage), _array_of(y, storage))
        return tl.tensor(TensorHandle(chosen, kind.scalar), kind)
    result = tl.where(condition, x, y, _semantic=semantic)
    if None not in kinds and type(condition) is tl.tensor and _suits_numpy(result.dtype, x, y):
        _selections[kinds] = result.type
    return result


def negative(value: Any) -> Any:
    return semantic.minus(value) if type(value) is tl.tensor else -plain(value)


def inverse(value: Any) -> Any:
    return semantic.invert(value) if type(value) is tl.tensor else ~plain(value)


def _as_mask(value: tl.tensor) -> tl.tensor:
    return value if value.dtype is tl.int1 else semantic.cast(value, tl.int1)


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


_constant = functools.lru_cache(maxsize=1024, typed=True)(semantic.to_tensor)


def assigned(value: Any) -> Any:
    """A number becomes a tensor once it has a name."""
    value = plain(value)
    return _constant(value) if isinstance(value, (int, float)) else value

"""Triton's NumPy builder, with checked memory, and with narrow floats that compute as numbers."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton._utils import TRITON_MAX_TENSOR_NUMEL
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from .floats import FLOAT8_NAMES, HELD_AS_BITS, Array, decode, encode, encode_towards_zero, storage_of

# The program that this thread is running: its `memory`, `index`, `grid`, and whether to `debug`.
program = threading.local()
_FROM_NUMBER = -1


def pointer_into(argument: int, element: tl.dtype) -> tl.pointer_type:
    """The type for a pointer's handle. Arithmetic passes it on, so an access knows its argument."""
    pointer = tl.pointer_type(element)
    pointer.argument = argument
    return pointer


def _argument_of(pointers: TensorHandle) -> int:
    return getattr(pointers.dtype, "argument", _FROM_NUMBER)


def numbers_of(handle: TensorHandle) -> Array:
    return decode(handle.data, handle.dtype)


def handle_of(values: Array, dtype: tl.dtype) -> TensorHandle:
    return TensorHandle(encode(values, dtype), dtype)


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    """For the functions that NumPy lacks."""
    return lambda *arrays: function(*(torch.from_numpy(array.copy()) for array in arrays)).numpy()


def _lanes(values: Array | None, pointers: TensorHandle) -> Array | None:
    if values is None:
        return None
    shape = pointers.data.shape
    return np.ascontiguousarray(values if values.shape == shape else np.broadcast_to(values, shape))


def _access(method: Any, pointers: TensorHandle, mask: Array | None, values: Array) -> None:
    addresses = np.ascontiguousarray(pointers.data)
    method(_argument_of(pointers), addresses, _lanes(mask, pointers), _lanes(values, pointers))


def _dense(pointers: TensorHandle, *others: TensorHandle) -> list[TensorHandle]:
    """Triton's own atomic operations ignore strides."""
    return [TensorHandle(_lanes(each.data, pointers), each.dtype) for each in (pointers, *others)]


def load_lanes(pointers: TensorHandle, mask: Array | None, other: Array | None) -> TensorHandle:
    element = pointers.dtype.element_ty
    values = np.zeros(pointers.data.shape, storage_of(element))
    if other is not None:
        values[...] = other
    _access(program.memory.load, pointers, mask, values)
    return TensorHandle(values, element)


def store_lanes(pointers: TensorHandle, mask: Array | None, values: Array) -> None:
    _access(
        program.memory.store, pointers, mask, values.astype(storage_of(pointers.dtype.element_ty), copy=False)
    )


class _Builder(interpreter.InterpreterBuilder):
    options: Any

    def __init__(self) -> None:
        super().__init__()
        self.options = dataclasses.replace(
            self.options,
            sanitize_overflow=False,
            supported_fp8_dtypes=FLOAT8_NAMES,
            allowed_dot_input_precisions=("ieee", "hf32", "tf32"),
            default_dot_input_precision="ieee",
        )

    grid_idx = property(lambda _: program.index)
    grid_dim = property(lambda _: program.grid)

    def get_bf16(self, value: float) -> TensorHandle:
        return handle_of(np.array([value], np.float32), tl.bfloat16)

    # A block pointer's mask is a bare array.
    def create_masked_load(self, ptrs: Any, mask: Any, other: Any, *_: Any, **__: Any) -> TensorHandle:
        return load_lanes(ptrs, np.asarray(mask.data), None if other is None else other.data)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *_: Any) -> None:
        store_lanes(ptrs, np.asarray(mask.data), value.data)

    def create_tensor_pointer_load(self, ptr: Any, checked: Any, padding: Any, *_: Any) -> TensorHandle:
        pointers, mask = ptr.materialize_pointers(checked)
        is_nan = padding is not None and padding == ir.PADDING_OPTION.PAD_NAN
        return load_lanes(
            pointers, mask, encode(np.array([np.nan]), pointers.dtype.element_ty) if is_nan else None
        )

    def create_atomic_cas(self, ptr: Any, cmp: Any, val: Any, sem: Any, scope: Any) -> TensorHandle:
        _access(program.memory.admit_update, ptr, None, val.data)
        return super().create_atomic_cas(*_dense(ptr, cmp, val), sem, scope)

    def create_atomic_rmw(self, op: Any, ptr: Any, val: Any, mask: Any, sem: Any, scope: Any) -> TensorHandle:
        _access(program.memory.admit_update, ptr, mask.data, val.data)
        if op != ir.ATOMIC_OP.FADD or val.dtype.primitive_bitwidth > 16:
            return super().create_atomic_rmw(op, *_dense(ptr, val, mask), sem, scope)
        # A lane at a time, since several may have one address.
        before = np.zeros(ptr.data.shape, val.data.dtype)
        for lane in zip(*np.nonzero(mask.data), strict=True):
            pointer = TensorHandle(ptr.data[lane].reshape(1), ptr.dtype)
            old = load_lanes(pointer, None, None)
            before[lane] = old.data[0]
            store_lanes(
                pointer, None, self.create_fadd(old, TensorHandle(val.data[lane].reshape(1), val.dtype)).data
            )
        return TensorHandle(before, val.dtype)

    def cast_impl(self, src: TensorHandle, dst_type: tl.dtype) -> TensorHandle:
        return handle_of(numbers_of(src), dst_type.scalar)

    def create_fp_to_fp(self, src: TensorHandle, dst_type: tl.dtype, rounding_mode: Any) -> TensorHandle:
        if rounding_mode is not None and rounding_mode == ir.ROUNDING_MODE.RTZ:
            return TensorHandle(encode_towards_zero(numbers_of(src), dst_type.scalar), dst_type.scalar)
        return self.cast_impl(src, dst_type)

    def create_bitcast(self, src: TensorHandle, dst_type: tl.dtype) -> TensorHandle:
        if dst_type.scalar.is_ptr():
            return TensorHandle(src.data, pointer_into(_argument_of(src), dst_type.scalar.element_ty))
        return super().create_bitcast(src, dst_type)

    def create_select(self, cond: TensorHandle, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        mixes_arguments = _argument_of(lhs) != _argument_of(rhs)
        dtype = tl.pointer_type(lhs.dtype.element_ty) if mixes_arguments else lhs.dtype
        return TensorHandle(np.where(cond.data, lhs.data, rhs.data), dtype)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
        held_as_bits = lhs.dtype.name in HELD_AS_BITS
        result = op(numbers_of(lhs), numbers_of(rhs)) if held_as_bits else op(lhs.data, rhs.data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else handle_of(result, lhs.dtype)

    def unary_op(self, arg: TensorHandle, op: Any) -> TensorHandle:
        return handle_of(op(numbers_of(arg)), arg.dtype)

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, arg: Any, low: Any, high: Any, propagate_nans: Any) -> TensorHandle:
        return handle_of(np.clip(numbers_of(arg), numbers_of(low), numbers_of(high)), arg.dtype)

    def create_fma(self, x: Any, y: Any, z: Any) -> TensorHandle:
        return handle_of(numbers_of(x).astype(np.float64) * numbers_of(y) + numbers_of(z), z.dtype)

    def create_dot(self, a: Any, b: Any, d: Any, *_: Any) -> TensorHandle:
        total = numbers_of(d)
        return handle_of(np.matmul(numbers_of(a), numbers_of(b), dtype=total.dtype) + total, d.dtype)


class _Semantic(TritonSemantic):
    def arange(self, start: int, end: int, *, ret_ty: Any = None) -> tl.tensor:
        """Triton-Ascend takes any length."""
        if not isinstance(start, int) or not isinstance(end, int):
            raise ValueError("arange's arguments must be of type tl.constexpr")
        if not 0 <= start < end < 2**31:
            raise ValueError(f"arange needs 0 <= start < end within int32, and has {start} and {end}")
        kind = block_of(tl.int32, (end - start,))
        return tl.tensor(TensorHandle(np.arange(start, end, dtype=np.int32), tl.int32), kind)

    def _str_to_dot_input_precision(self, input_precision: str) -> str:
        if input_precision.lower() not in self.builder.options.allowed_dot_input_precisions:
            raise ValueError(f"input_precision cannot be {input_precision!r}")
        return input_precision


builder = _Builder()
semantic = _Semantic(builder)
_blocks: dict[tuple[str, tuple[int, ...]], tl.block_type] = {}


def block_of(dtype: tl.dtype, shape: tuple[int, ...]) -> tl.dtype:
    """With no shape, the scalar type."""
    if not shape:
        return dtype
    if (block := _blocks.get((dtype.name, shape))) is None:
        block = _blocks[dtype.name, shape] = tl.block_type(dtype, list(shape))
    return block


def shape_of(value: tl.tensor) -> tuple[int, ...]:
    """A scalar's is empty, though its array has one dimension."""
    return value.handle.data.shape if type(value.type) is tl.block_type else ()


def tensor_of(data: Array, dtype: tl.dtype) -> tl.tensor:
    """From stored values. `dtype` is that of a handle."""
    public = tl.pointer_type(dtype.element_ty) if dtype.is_ptr() else dtype
    return tl.tensor(
        TensorHandle(data if data.ndim else data.reshape(1), dtype), block_of(public, data.shape)
    )


def _count_elements(shape: Any) -> int:
    """Triton-Ascend's blocks need not have powers of two as their sizes."""
    if not all(isinstance(size, int) for size in shape):
        raise TypeError(f"the sizes of a block must be of type tl.constexpr, not {list(shape)}")
    count = math.prod(shape)
    if count > TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"numel ({count}) exceeds triton maximum tensor numel ({TRITON_MAX_TENSOR_NUMEL})")
    return count


def _stay_tritons_type(kind: Any) -> None:
    """The compiler's types have no sign, which NumPy needs."""
    original = kind.to_ir
    kind.to_ir = lambda self, target: self if target is builder else original(self, target)


class _Derived:
    """An attribute that is computed when it is read, unless it has been set."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._compute(instance)


def _initialize_tensor(self: Any, handle: Any, type: tl.dtype) -> None:
    self.handle, self.type, self.dtype = handle, type, type.scalar


def _initialize_handle(self: Any, data: Array, dtype: tl.dtype) -> None:
    self.data, self.dtype, self.attr = data, dtype, {}


def _with_element(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    known: dict[tuple[str, str], Any] = {}

    def with_element_ty(self: tl.block_type, scalar_ty: tl.dtype) -> Any:
        key = self.name, scalar_ty.name
        return known.get(key) or known.setdefault(key, original(self, scalar_ty))

    return with_element_ty


def _sizes(value: tl.tensor) -> Any:
    return value.type.shape if value.type.is_block() else ()


@functools.cache
def adapt_triton() -> None:
    """All that changes in Triton's language. The last six mean the same as before, and take less time."""
    tl.core.validate_block_shape = _count_elements
    for kind in (tl.dtype, tl.block_type):
        _stay_tritons_type(kind)
    tl.block_type.with_element_ty = _with_element(tl.block_type.with_element_ty)
    tl.tensor.shape = _Derived(lambda value: tl.tuple([tl.constexpr(size) for size in _sizes(value)]))
    tl.tensor.numel = _Derived(lambda value: tl.constexpr(math.prod(_sizes(value))))
    tl.tensor.__init__ = _initialize_tensor
    TensorHandle.__init__ = _initialize_handle
    interpreter._get_np_dtype = functools.partial(_storage_or, interpreter._get_np_dtype)


def _storage_or(original: Callable[[tl.dtype], Any], dtype: tl.dtype) -> Any:
    try:
        return storage_of(dtype)
    except KeyError:
        return original(dtype)

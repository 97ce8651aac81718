"""Reductions and scans. Narrow floats accumulate in float32, and round once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from .builder import numbers_of, shape_of, tensor_of
from .floats import Array, encode
from .operators import NotScalarError, assigned, plain

# Takes the values so far and then the next ones, and gives one tensor or a tuple.
Combine = Callable[..., Any]

# By the name of the function that combines, in triton.language.standard.
_UFUNCS: dict[str, np.ufunc] = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
    "_or_combine": np.bitwise_or,
}
_PICKERS = {
    f"_arg{name}_combine_tie_break_{tie}": pick
    for name, pick in (("max", np.argmax), ("min", np.argmin))
    for tie in ("left", "fast")
}


def _standard_name(combine: Combine) -> str:
    return combine.__name__ if combine.__module__ == tl.standard.__name__ else ""


def _combined(
    combine: Combine, dtypes: list[tl.dtype], left: Sequence[Array], right: Sequence[Array]
) -> list[Array]:
    """Of whole arrays at once, unless the function branches on its values."""

    def call(index: Any) -> list[Array]:
        values = zip((*left, *right), dtypes * 2, strict=True)
        result = combine(*(tensor_of(np.asarray(data[index]), dtype) for data, dtype in values))
        return [assigned(each).handle.data for each in ([result] if len(dtypes) == 1 else result)]

    results = [np.empty_like(data) for data in left]
    try:
        parts = [(..., call(...))]
    except NotScalarError:
        parts = [(index, [data[0] for data in call(index)]) for index in np.ndindex(left[0].shape)]  # type: ignore[misc]
    for index, part in parts:
        for result, data in zip(results, part, strict=True):
            result[index] = data
    return results


def _scanned(combine: Combine, values: Sequence[tl.tensor], arrays: list[Array]) -> list[Array]:
    """Along the first axis, in a logarithmic number of steps. The function is associative."""
    dtypes, arrays, step = [value.dtype for value in values], [data.copy() for data in arrays], 1
    while step < len(arrays[0]):
        later = _combined(
            combine, dtypes, [data[:-step] for data in arrays], [data[step:] for data in arrays]
        )
        for data, new in zip(arrays, later, strict=True):
            data[step:] = new
        step *= 2
    return arrays


def _checked_axis(value: tl.tensor, axis: int) -> int:
    rank = len(shape_of(value))
    if not -rank <= axis < rank:
        raise ValueError(f"invalid axis {axis} for a block of {rank} dimensions")
    return axis % rank


def reduce(input: Any, axis: Any, combine: Combine, keep_dims: Any = False) -> Any:
    values = [input] if type(input) is tl.tensor else list(input)
    first, name, axis = values[0], _standard_name(combine), plain(axis)
    axis = None if axis is None else _checked_axis(first, axis)
    shape = [1 if axis in (None, dim) else size for dim, size in enumerate(shape_of(first))]
    if name in _UFUNCS:
        numbers = numbers_of(first.handle)
        total = _UFUNCS[name].reduce(numbers, axis, dtype=numbers.dtype, keepdims=True)
        results = [encode(total, first.dtype)]
    elif name in _PICKERS and axis is not None:
        picked = _PICKERS[name](numbers_of(first.handle), axis, keepdims=True)
        results = [np.take_along_axis(value.handle.data, picked, axis) for value in values]
    else:
        arrays = [value.handle.data for value in values]
        arrays = [data.ravel() if axis is None else np.moveaxis(data, axis, 0) for data in arrays]
        results = [data[-1:] for data in _scanned(combine, values, arrays)]
    if not keep_dims:
        shape = [] if axis is None else shape[:axis] + shape[axis + 1 :]
    tensors = [
        tensor_of(data.reshape(shape), value.dtype) for data, value in zip(results, values, strict=True)
    ]
    return tensors[0] if type(input) is tl.tensor else tuple(tensors)


def reduce_with_indices(input: tl.tensor, axis: Any, combine: Combine, keep_dims: Any = False) -> Any:
    indices = np.indices(shape_of(input), np.int32)[_checked_axis(input, plain(axis))]
    return reduce((input, tensor_of(indices, tl.int32)), axis, combine, keep_dims)


def scan(input: Any, axis: Any, combine: Combine, reverse: Any = False) -> Any:
    values = [input] if type(input) is tl.tensor else list(input)
    first, name = values[0], _standard_name(combine)
    axis, order = _checked_axis(first, plain(axis)), -1 if reverse else 1
    if name in _UFUNCS:
        numbers = np.moveaxis(numbers_of(first.handle), axis, 0)[::order]
        results = [encode(_UFUNCS[name].accumulate(numbers, dtype=numbers.dtype), first.dtype)]
    else:
        results = _scanned(
            combine, values, [np.moveaxis(each.handle.data, axis, 0)[::order] for each in values]
        )
    tensors = [
        tensor_of(np.moveaxis(data[::order], 0, axis), value.dtype)
        for data, value in zip(results, values, strict=True)
    ]
    return tensors[0] if type(input) is tl.tensor else tuple(tensors)

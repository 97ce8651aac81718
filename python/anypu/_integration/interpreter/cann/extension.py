"""Triton-Ascend's additions to the language. Those that address a card's own buffers are absent."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from ..builder import numbers_of, shape_of, tensor_of
from ..functions import as_int, cast, elementwise, loop_range
from ..operators import plain

__all__ = [
    "atan2",
    "cast",
    "compile_hint",
    "extract_slice",
    "finitef",
    "flip",
    "get_element",
    "insert_slice",
    "isfinited",
    "multibuffer",
    "parallel",
    "scope",
    "sort",
]

atan2 = elementwise(np.arctan2)
finitef = isfinited = elementwise(np.isfinite, tl.int1)
parallel = loop_range


def _window(block: tl.tensor, offsets: Any, sizes: Any, strides: Any) -> tuple[Any, ...]:
    shape = shape_of(block)
    if not len(shape) == len(offsets) == len(sizes) == len(strides):
        raise ValueError(f"a block of shape {shape} needs {len(shape)} offsets, sizes and strides")
    indices = []
    for length, *bounds in zip(shape, offsets, sizes, strides, strict=True):
        offset, size, stride = map(as_int, bounds)
        if offset < 0 or size < 1 or stride < 0 or offset + (size - 1) * stride >= length:
            raise IndexError(f"{size} elements from {offset} on, {stride} apart, do not lie within {length}")
        indices.append(offset + stride * np.arange(size))
    return np.ix_(*indices)


def extract_slice(ful: tl.tensor, offsets: Any, sizes: Any, strides: Any) -> tl.tensor:
    return tensor_of(ful.handle.data[_window(ful, offsets, sizes, strides)], ful.handle.dtype)


def insert_slice(ful: tl.tensor, sub: tl.tensor, offsets: Any, sizes: Any, strides: Any) -> tl.tensor:
    if sub.dtype != ful.dtype or shape_of(sub) != tuple(map(as_int, sizes)):
        raise ValueError(
            f"{sub.type} cannot replace a slice of sizes {list(map(as_int, sizes))} in {ful.type}"
        )
    data = ful.handle.data.copy()
    data[_window(ful, offsets, sizes, strides)] = sub.handle.data
    return tensor_of(data, ful.handle.dtype)


def get_element(src: tl.tensor, indice: Any) -> tl.tensor:
    ones = [1] * len(indice)
    return tensor_of(src.handle.data[_window(src, indice, ones, ones)].reshape(()), src.handle.dtype)


def flip(ptr: tl.tensor, dim: Any = -1) -> tl.tensor:
    return tensor_of(np.flip(ptr.handle.data, -1 if plain(dim) is None else plain(dim)), ptr.handle.dtype)


def sort(ptr: tl.tensor, dim: Any = -1, descending: Any = False) -> tl.tensor:
    if plain(dim) not in (-1, len(shape_of(ptr)) - 1):
        raise ValueError(f"only the last dimension can be sorted, and not {plain(dim)}")
    order = np.argsort(numbers_of(ptr.handle), kind="stable")[..., :: -1 if descending else 1]
    return tensor_of(np.take_along_axis(ptr.handle.data, order, -1), ptr.dtype)


def compile_hint(ptr: tl.tensor, hint_name: Any, hint_val: Any = None) -> None:
    if not isinstance(plain(hint_name), str):
        raise TypeError(f"the name of a hint is a string, and not {hint_name!r}")


def multibuffer(src: tl.tensor, size: Any) -> None:
    if plain(size) != 2:
        raise ValueError(f"multibuffer takes only the size 2, and not {plain(size)}")


def scope(core_mode: Any = None, **hints: Any) -> contextlib.AbstractContextManager[None]:
    """Which of a card's cores runs the statements changes no result."""
    if plain(core_mode) not in (None, "cube", "vector"):
        raise ValueError(f'core_mode must be "cube" or "vector", and not {plain(core_mode)!r}')
    return contextlib.nullcontext()


METHODS: dict[str, Callable[..., tl.tensor]] = {
    each.__name__: each for each in (extract_slice, insert_slice, get_element)
}

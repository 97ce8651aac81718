"""The two ways in which the vendor's test cases compare values. Each returns what differs, or None."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from .common_utils import is_iterable

_COMPARABLE = "bool uint8 int8 uint16 int16 int32 int64 float16 float32 float64"


def _first(differences: Iterable[str | None]) -> str | None:
    return next(filter(None, differences), None)


def _outliers(x: Any, y: Any, tolerance: float) -> str | None:
    """The tolerance is also the share of the elements that may miss it. It is absolute or relative."""
    is_number = ~np.isnan(x)
    if (is_number == np.isnan(y)).any():
        return "result error: NaN is in different places"
    with np.errstate(all="ignore"):
        error = np.abs(y - x)[is_number]
        magnitude = np.maximum(np.abs(x), np.abs(y))[is_number] + (6e-8 if x.dtype == np.float16 else 1e-9)
        misses = min(np.count_nonzero(~(each <= tolerance)) for each in (error, error / magnitude))
    if misses <= x.size * tolerance:
        return None
    return f"result error: {misses} of {x.size} elements differ by more than {tolerance}, up to {error.max()}"


def relative_difference(x: Any, y: Any, prec: float, prec16: float, converts: bool) -> str | None:
    if isinstance(x, Sequence) and isinstance(y, Sequence):
        return _first(relative_difference(a, b, prec, prec16, converts) for a, b in zip(x, y, strict=False))
    if isinstance(x, Sequence) and torch.is_tensor(y):
        x = torch.tensor(x, dtype=y.dtype)
    elif isinstance(y, Sequence) and torch.is_tensor(x):
        y = torch.tensor(y, dtype=x.dtype)
    if torch.is_tensor(x) and torch.is_tensor(y):
        x, y = x.detach().cpu().to(y.dtype if converts else x.dtype), y.detach().cpu()
        if x.dtype == y.dtype == torch.bfloat16 and x.shape == y.shape:
            is_close = torch.allclose(x, y, prec16, prec16)
            return None if is_close else f"result error: they differ by up to {(x - y).abs().max().item()}"
    elif isinstance(x, Number) and isinstance(y, Number):
        x, y = np.array(x), np.array(y)
    for facet in ("shape", "dtype"):
        if getattr(x, facet) != getattr(y, facet):
            return f"{facet} error: {getattr(x, facet)} and {getattr(y, facet)}"
    x, y = np.atleast_1d(x), np.atleast_1d(y)
    if x.dtype.name not in _COMPARABLE.split():
        return f"required dtype in {_COMPARABLE}, not {x.dtype}"
    if x.dtype == bool:
        return None if (x == y).all() else f"result error: {np.count_nonzero(x != y)} elements differ"
    return _outliers(x, y, prec16 if x.dtype == np.float16 else prec)


def largest_error(x: torch.Tensor, y: torch.Tensor, allow_inf: bool) -> float:
    """In the first one's dtype, which on the CPU is at least float32. NaN equals NaN."""
    widens = x.is_cpu and x.dtype in (torch.float16, torch.bfloat16)
    wide = torch.complex128 if x.is_complex() else torch.float64
    a, b = x.detach().cpu(), y.detach().cpu().to(torch.float32 if widens else x.dtype)
    # Large integers are subtracted first, since float64 would round them.
    error = ((a - b).to(wide) if a.dtype == torch.int64 else a.to(wide) - b.to(wide)).abs()
    a, b = a.to(wide), b.to(wide)
    is_same = (a.isnan() & b.isnan()) | (a.isinf() & (a == b) & allow_inf)
    return error.masked_fill(is_same, 0).nan_to_num(math.inf, math.inf).max().item() if a.numel() else 0


@dataclass(frozen=True)
class AbsoluteComparison:
    tolerance: float
    allow_inf: bool = False
    exact_dtype: bool = False

    def difference(self, x: Any, y: Any) -> str | None:
        if any(isinstance(each, Number | np.bool_) for each in (x, y)):
            return self._of_numbers(*(each.item() if torch.is_tensor(each) else each for each in (x, y)))
        if torch.is_tensor(x) and torch.is_tensor(y):
            return self._of_tensors(x, y)
        if isinstance(x, dict) and isinstance(y, dict):
            keys = list if isinstance(x, OrderedDict) and isinstance(y, OrderedDict) else set
            return self._exact(keys(x), keys(y)) or _first(self.difference(x[key], y[key]) for key in x)
        is_whole = all(isinstance(each, str | bytes) for each in (x, y)) or type(x) is type(y) is set
        if is_whole or not (is_iterable(x) and is_iterable(y)):
            return self._exact(x, y)
        return self._exact(len(x), len(y), "lengths: ") or _first(map(self.difference, x, y))

    @staticmethod
    def _exact(x: Any, y: Any, what: str = "") -> str | None:
        return None if x == y else f"{what}{x!r} != {y!r}"

    def _of_numbers(self, x: Any, y: Any) -> str | None:
        if isinstance(x, np.bool_) or isinstance(y, np.bool_):
            return self._exact(x, y)
        if math.inf in (abs(x), abs(y)):
            return self._exact(x, y) if self.allow_inf else f"Expected finite numbers, and got {x} and {y}"
        return None if abs(x - y) <= self.tolerance else f"{x} and {y} differ by more than {self.tolerance}"

    def _of_tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        facets = ["is_sparse", "is_quantized", "shape", *["dtype"] * (self.exact_dtype or x.is_quantized)]
        if found := _first(self._exact(getattr(x, each), getattr(y, each), f"{each}: ") for each in facets):
            return found
        if x.is_sparse or x.is_quantized:
            return self.difference(_parts(x), _parts(y))
        error = largest_error(x, y, self.allow_inf)
        return None if error <= self.tolerance else f"They differ by up to {error}, and not {self.tolerance}"


def _parts(tensor: torch.Tensor) -> list[Any]:
    if tensor.is_sparse:
        merged = tensor.detach().cpu().coalesce()
        return [merged.indices(), merged.values()]
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), [tensor.q_scale(), tensor.q_zero_point()]]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), [scales, zero_points, tensor.q_per_channel_axis()]]

"""Triton-Ascend's mathematical functions, which mean what C's do."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from ..builder import semantic, through_torch
from ..functions import MATH, elementwise
from .extension import atan2, finitef, flip, isfinited  # noqa: F401

exp, exp2, log, log2, cos, sin = (MATH[name] for name in ("exp", "exp2", "log", "log2", "cos", "sin"))
sqrt, sqrt_rn, rsqrt, div_rn = (MATH[name] for name in ("sqrt", "sqrt_rn", "rsqrt", "div_rn"))
erf, floor, ceil = (MATH[name] for name in ("erf", "floor", "ceil"))
abs, fdiv, fma, umulhi = tl.math.abs, tl.math.fdiv, tl.math.fma, tl.math.umulhi
fast_expf, fast_dividef = exp, div_rn

tan, asin, acos, atan = map(elementwise, (np.tan, np.arcsin, np.arccos, np.arctan))
sinh, cosh, tanh = map(elementwise, (np.sinh, np.cosh, np.tanh))
asinh, acosh, atanh = map(elementwise, (np.arcsinh, np.arccosh, np.arctanh))
log1p, log10, expm1, reciprocal = map(elementwise, (np.log1p, np.log10, np.expm1, np.reciprocal))
pow, fmod, hypot, copysign = map(elementwise, (np.power, np.fmod, np.hypot, np.copysign))
trunc, rint, nearbyint = map(elementwise, (np.trunc, np.rint, np.rint))
round = elementwise(lambda x: np.trunc(x) + np.where(np.abs(x - np.trunc(x)) >= 0.5, np.sign(x), 0))
relu = elementwise(lambda x: np.maximum(x, 0))
isnan, isinf, signbit = (elementwise(each, tl.int1) for each in (np.isnan, np.isinf, np.signbit))
erfinv, lgamma, cyl_bessel_i0 = (
    elementwise(through_torch(each)) for each in (torch.erfinv, torch.lgamma, torch.i0)
)


def float_as_int(arg0: Any) -> tl.tensor:
    return semantic.bitcast(semantic.to_tensor(arg0), tl.int32)

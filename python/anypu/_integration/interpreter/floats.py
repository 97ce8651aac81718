"""The floating types that NumPy lacks. They are held as their bits, and computed in float32."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl

Array = np.ndarray[Any, Any]

_FLOAT8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
FLOAT8_NAMES = tuple(_FLOAT8)
HELD_AS_BITS = {"bf16", *_FLOAT8}
_STORAGE: dict[str, np.dtype[Any]] = {
    **{f"{sign}int{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **dict.fromkeys(_FLOAT8, np.dtype(np.uint8)),
    "int1": np.dtype(bool),
    "bf16": np.dtype(np.uint16),
}
_ADDRESS = np.dtype(np.uint64)


def storage_of(dtype: tl.dtype) -> np.dtype[Any]:
    scalar = dtype.scalar
    return _ADDRESS if type(scalar) is tl.pointer_type else _STORAGE[scalar.name]


@functools.cache
def _float8_values(name: str) -> Array:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(_FLOAT8[name]).float().numpy()


def decode(data: Array, dtype: tl.dtype) -> Array:
    """The numbers, with every float narrower than float32 widened to it."""
    name = dtype.name
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    if name in _FLOAT8:
        return _float8_values(name)[data]
    return data.astype(np.float32) if name == "fp16" else data


def encode(values: Array, dtype: tl.dtype) -> Array:
    """Rounds floats to the nearest, and ties to even. A float8 saturates, as in Triton's back ends."""
    name = dtype.name
    if name not in HELD_AS_BITS:
        return values.astype(storage_of(dtype), copy=False)
    wide = values.astype(np.float32, copy=False)
    if name == "bf16":
        bits = wide.view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(wide == wide, rounded, 0x7FC0).astype(np.uint16)
    most = torch.finfo(_FLOAT8[name]).max
    return torch.from_numpy(np.clip(wide, -most, most)).to(_FLOAT8[name]).view(torch.uint8).numpy()


def encode_towards_zero(values: Array, dtype: tl.dtype) -> Array:
    nearest = encode(values, dtype)
    bits = nearest.view(f"uint{8 * nearest.itemsize}")
    return (bits - (np.abs(decode(nearest, dtype)) > np.abs(values))).view(nearest.dtype)

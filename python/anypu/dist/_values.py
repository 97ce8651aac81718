"""Turns arrays, numbers and lists into tensors without losing a bit, and back."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native import C


class Packed(NamedTuple):
    tensor: torch.Tensor
    # Gives a result the kind of the original.
    unpack: Callable[[torch.Tensor], Any]
    # The dtype was inferred from Python numbers, so it may yield to another rank's.
    weak: bool = False


def pack(value: Any, allow_uint64: bool = False) -> Packed:
    if isinstance(value, torch.Tensor):
        return Packed(value, lambda result: result)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        # The copy is writable and has the strides and byte order that PyTorch needs.
        array = numpy.array(value, dtype=value.dtype.newbyteorder("="), order="C")
        index = () if isinstance(value, numpy.generic) else ...
        return Packed(torch.from_numpy(array), lambda result: result.numpy(force=True)[index])
    if isinstance(value, int | float | complex | list | tuple):
        unpack = (lambda result: tuple(result.tolist())) if isinstance(value, tuple) else torch.Tensor.tolist
        return Packed(_from_numbers(value, allow_uint64), unpack, weak=True)
    raise TypeError(
        f"expected a tensor, an array, a number or a list of numbers, but got {type(value).__name__}. "
        "all_gather_object and broadcast_object carry anything else."
    )


def _from_numbers(value: Any, allow_uint64: bool) -> torch.Tensor:
    # torch.seed() gives such numbers half of the time.
    if allow_uint64 and isinstance(value, int) and 2**63 <= value < 2**64:
        return torch.tensor(value, dtype=torch.uint64, device="cpu")
    try:
        tensor = torch.tensor(value, device="cpu")
    except C.npu.DeviceFailure:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"expected numbers that fit 64 bits, in lists of equal length ({error}). "
            "all_gather_object and broadcast_object carry anything else."
        ) from None
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.tensor(value, dtype=torch.promote_types(tensor.dtype, torch.float64), device="cpu")
    return tensor

"""The vendor's storage formats. A format is a tag and some padding: shapes and values never change."""

import enum
from collections.abc import Sequence
from typing import Any

import torch

from anypu._native import C


class _NamedCode(enum.IntEnum):
    def __str__(self) -> str:
        return self.name


# Old checkpoints name this class by its path.
Format: Any = _NamedCode("Format", C.npu.formats(), module=__name__)  # type: ignore[call-arg, arg-type]
Format.__doc__ = "The codes of the storage formats."


def get_npu_format(self: torch.Tensor) -> Any:
    """The format of the tensor's storage."""
    return Format(C.npu.format_of(self))


def _bits(dtype: torch.dtype | int) -> int:
    if not isinstance(dtype, torch.dtype):
        return C.vendor_ops.bits_of_dtype(dtype)
    return 4 if str(dtype) == "torch.float4_e2m1fn_x2" else 8 * dtype.itemsize


def _tile_bits(customize_dtype: torch.dtype | int | None, input_dtype: torch.dtype | int | None) -> int:
    laid_out_for = input_dtype if customize_dtype is None else customize_dtype
    if laid_out_for is None:
        return 0
    # A byte holds two values of 4 bits, so a tile is half as many elements wide.
    return _bits(laid_out_for) * (2 if input_dtype is not None and _bits(input_dtype) == 4 else 1)


def npu_format_cast(
    self: torch.Tensor,
    acl_format: int | torch.Tensor,
    *,
    customize_dtype: torch.dtype | int | None = None,
    input_dtype: torch.dtype | int | None = None,
) -> torch.Tensor:
    """Casts to a format, or to that of another tensor. Between base formats, it relabels the tensor."""
    # `torch.fx` can follow only the operator. Dynamo is left to break its graph: Inductor drops formats.
    if isinstance(self, torch.fx.Proxy):
        dtypes = {"customize_dtype": customize_dtype, "input_dtype": input_dtype}
        return torch.ops.npu.npu_format_cast(self, acl_format, **dtypes)
    code = get_npu_format(acl_format) if isinstance(acl_format, torch.Tensor) else acl_format
    return C.npu.cast_format(self, code, _tile_bits(customize_dtype, input_dtype))


def npu_format_cast_(
    self: torch.Tensor,
    acl_format: int | torch.Tensor,
    *,
    customize_dtype: torch.dtype | int | None = None,
    input_dtype: torch.dtype | int | None = None,
) -> torch.Tensor:
    """Casts in place. Given a tensor, it copies that tensor's values and keeps its own format."""
    if isinstance(self, torch.fx.Proxy):
        dtypes = {"customize_dtype": customize_dtype, "input_dtype": input_dtype}
        return torch.ops.npu.npu_format_cast_(self, acl_format, **dtypes)
    if isinstance(acl_format, torch.Tensor):
        return self.copy_(acl_format)
    C.npu.cast_format_in_place(self, acl_format, _tile_bits(customize_dtype, input_dtype))
    return self


def get_storage_size(self: torch.Tensor) -> int:
    """How many elements the storage would have on a card, padding included."""
    return C.npu.physical_size(self)


def empty_with_format(
    size: Sequence[int], *, acl_format: int = 2, base_addr_aligned_kb: int | None = None, **options: Any
) -> torch.Tensor:
    """`torch.empty` on npu, in a storage format."""
    return npu_format_cast_(torch.empty(size, **{"device": "npu", **options}), acl_format)

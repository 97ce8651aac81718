"""PyTorch's `pipeline`, with the vendor's two further arguments."""

from typing import Any

import torch
from torch.distributed import pipelining

from ..utils._error_code import unsupported

__all__ = ["pipeline"]


def pipeline(
    module: torch.nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: dict[str, Any] | None = None,
    split_spec: Any = None,
    split_policy: Any = None,
    mode: str | None = None,
    atomic_units: list[str] | None = None,
) -> pipelining.Pipe:
    if mode == "fx":
        raise unsupported("pipeline(mode='fx')", "anypu lacks the vendor's own tracer. Use mode='export'")
    if mode not in (None, "export"):
        raise ValueError(f"mode must be None, 'export' or 'fx', but is {mode!r}")
    if atomic_units is not None:
        raise ValueError("atomic_units needs mode='fx'")
    return pipelining.pipeline(module, mb_args, mb_kwargs, split_spec, split_policy)

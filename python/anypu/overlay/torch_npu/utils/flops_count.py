"""Counting the arithmetic of matrix products, convolutions and attention, as the vendor counts it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_Arguments = dict[str, Any]


def _attention(given: _Arguments) -> int:
    """The forward pass. The vendor counts one for a multiplication with its addition, and ignores masks."""
    query, key, value = given["query"], given["key"], given["value"]
    layout = given.get("input_layout", "BNSD")
    keys = len(key) // len(given["actual_seq_kvlen"]) if layout == "TND" else key.size(layout.index("S"))
    return keys * (query.numel() + query.numel() * value.size(-1) // key.size(-1))


def _product(given: _Arguments, gathers: bool = False) -> int:
    left, right = list(given.values())[:2]
    ranks = given["world_size"] if gathers and not given.get("gather_index") else 1
    return 2 * left.numel() * right.size(-1) * ranks


_BY_ARGUMENTS: dict[str, Callable[[_Arguments], int]] = {
    "npu_mm_all_reduce_base": _product,
    "npu_mm_reduce_scatter_base": _product,
    "npu_all_gather_base_mm": functools.partial(_product, gathers=True),
}


def _flops(operator: Any, args: Any, kwargs: _Arguments, result: Any) -> int:
    from torch.utils.flop_counter import flop_registry

    name = operator.overloadpacket.__name__
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    if name.startswith(("npu_fusion_attention", "_scaled_dot_product")):
        return _attention(given) * (2 if "grad" in name or "backward" in name else 1)
    if name in _BY_ARGUMENTS:
        return _BY_ARGUMENTS[name](given)
    if name in ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"):
        plain = {key: value for key, value in kwargs.items() if key != "out"}
        return flop_registry[operator.overloadpacket](*args, **plain, out_val=result)
    return 0


class _Counts(TorchDispatchMode):
    """Sees the thread that started it, and that thread's backward passes."""

    recorded = traversed = 0
    is_on = is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        # Without autograd, composites such as `linear` arrive whole.
        if func.namespace == "aten" and not func.is_view and torch.is_inference_mode_enabled():
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and args[0].device.type == "npu":
            flops = _flops(func, args, kwargs, result)
            self.traversed += flops
            self.recorded += 0 if self.is_paused else flops
        return result


_counts = _Counts()


class _FlopsCounter:
    """All counters share one count."""

    def start(self) -> None:
        if not _counts.is_on:
            _counts.__enter__().is_on = True

    def stop(self) -> None:
        """Also clears the count."""
        if _counts.is_on:
            _counts.__exit__(None, None, None)
        _counts.is_on = _counts.is_paused = False
        _counts.recorded = _counts.traversed = 0

    def pause(self) -> None:
        _counts.is_paused = True

    def resume(self) -> None:
        _counts.is_paused = False

    def get_flops(self) -> list[int]:
        """The count without the pauses, and with them."""
        return [_counts.recorded, _counts.traversed]


class FlopsCounter(_FlopsCounter):
    def __init__(self) -> None:
        message = "This path will be deprecated; use torch_npu.utils.FlopsCounter."
        warnings.warn(message, FutureWarning, stacklevel=2)

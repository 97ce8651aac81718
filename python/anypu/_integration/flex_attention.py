"""Lets PyTorch's FlexAttention run on `npu`, as the vendor does."""

import functools
from types import ModuleType
from typing import Any

from .patching import Patch


def _accept_flex_attention(interface: ModuleType) -> None:
    original = interface._validate_device

    def validate_device(query: Any, key: Any, value: Any) -> None:
        if query.device.type != "npu":
            original(query, key, value)

    vars(interface)["_validate_device"] = validate_device


def _compose_flex_attention(operators: ModuleType) -> None:
    import torch
    from torch.amp.autocast_mode import _cast
    from torch.utils._python_dispatch import _detect_infra_mode

    original = operators.FlexAttentionHOP.__call__

    @functools.wraps(original)
    def call(self: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if query.device.type != "npu":
            return original(self, query, key, value, *args, **kwargs)
        if torch.is_autocast_enabled("npu"):
            narrowed = _cast((query, key, value), "npu", torch.get_autocast_dtype("npu"))
            with torch.autocast("npu", enabled=False):
                return call(self, *narrowed, *args, **kwargs)
        is_traced = _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
        attend = operators.sdpa_dense if is_traced else functools.partial(original, self)
        return attend(query, key, value, *args, **kwargs)

    operators.FlexAttentionHOP.__call__ = call


FLEX_ATTENTION_PATCHES = [
    Patch(
        "torch.nn.attention.flex_attention",
        "_validate_device",
        "FlexAttention refuses every device that is not on a fixed list.",
        _accept_flex_attention,
    ),
    Patch(
        "torch._higher_order_ops.flex_attention",
        "FlexAttentionHOP.__call__",
        "FlexAttention knows no other device's autocast, and Inductor has only Triton kernels for it.",
        _compose_flex_attention,
    ),
]

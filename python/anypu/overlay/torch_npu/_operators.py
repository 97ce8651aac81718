"""Makes each `torch.ops.npu.NAME` available as `torch_npu.NAME`, those that other libraries add included."""

from typing import Any

import torch

# Its place among the arguments of npu_fusion_attention.
_KEEP_PROB = 9


def names() -> list[str]:
    """The operators that are defined now."""
    qualified = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return sorted({name.removeprefix("npu::") for name in qualified if name.startswith("npu::")})


def find(name: str) -> Any:
    if not name.startswith("__") and (schemas := torch._C._jit_get_schemas_for_operator(f"npu::{name}")):
        operator = getattr(torch.ops.npu, name)
        operator.__doc__ = "\n".join([*map(str, schemas), "", "See anypu's docs/fused-operators.md."])
        return operator
    message = f"module 'torch_npu' has no attribute '{name}'"
    if name.lstrip("_").startswith("npu_"):
        message += ": anypu lacks this operator. docs/fused-operators.md shows how to supply one."
    raise AttributeError(message)


def _attend(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.npu.npu_fusion_attention(*args, **kwargs)


def npu_fusion_attention(*args: Any, **kwargs: Any) -> Any:
    """`torch.ops.npu.npu_fusion_attention`. With dropout it stays outside compiled graphs.

    A graph would hold the returned seed as a constant, and the gradient could not repeat the dropout.
    """
    keep_prob = args[_KEEP_PROB] if len(args) > _KEEP_PROB else kwargs.get("keep_prob", 1)
    if torch.compiler.is_dynamo_compiling() and keep_prob < 1:
        return torch.compiler.disable(_attend)(*args, **kwargs)
    return _attend(*args, **kwargs)

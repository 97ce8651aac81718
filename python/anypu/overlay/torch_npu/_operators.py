"""Makes each `torch.ops.npu.NAME` available as `torch_npu.NAME`, those that other libraries add included.

The operators of `torch.ops.atb` are there too, except for those of `torch_npu.atb`.
"""

from typing import Any

import torch

# Its place among the arguments of npu_fusion_attention.
_KEEP_PROB = 9
_PRIVATE_IN_ATB_MODULE = (
    "_npu_flash_attention_prefix_v2",
    "_npu_flash_attention_v2",
    "_npu_multi_head_latent_attention_get_workspace",
    "_npu_paged_attention_v2",
    "_npu_paged_attention_v2_get_workspace",
)


def names(namespace: str = "npu") -> list[str]:
    """The operators that are defined now."""
    prefix = f"{namespace}::"
    overloads = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)]
    return sorted({name.removeprefix(prefix).partition(".")[0] for name in overloads})


def is_in_atb_module(name: str) -> bool:
    return name.startswith("npu_") or name in _PRIVATE_IN_ATB_MODULE


def find(name: str) -> Any:
    return find_in("torch_npu", name, ["npu"] if is_in_atb_module(name) else ["npu", "atb"])


def find_in(module: str, name: str, namespaces: list[str]) -> Any:
    for namespace in [] if name.startswith("__") else namespaces:
        if schemas := torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"):
            operator = getattr(getattr(torch.ops, namespace), name)
            operator.__doc__ = "\n".join([*map(str, schemas), "", "See anypu's docs/fused-operators.md."])
            return operator
    message = f"module '{module}' has no attribute '{name}'"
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


torch.jit._builtins._register_builtin(npu_fusion_attention, "npu::npu_fusion_attention")

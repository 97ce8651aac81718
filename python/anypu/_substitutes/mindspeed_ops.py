"""What MindSpeed's operator builders would compile.

Its extensions call the kernels that torch_npu's operators call, so each function only passes arguments on.
"""

import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anypu._integration.substitutes import counted

_npu = torch.ops.npu
_Groups = Tensor | list[int]
_Gradients = tuple[list[Tensor], list[Tensor], list[Tensor]]
_BY_ROWS, _BY_INNER, _ONE_RESULT = 0, 2, 3


def _by_position(operator: Any, order: str) -> Callable[..., Any]:
    """For a function whose arguments are the operator's in another order."""
    return lambda *args: operator(**dict(zip(order.split(), args, strict=True)))


_MASKS = "head_num input_layout pse padding_mask atten_mask"
_BAND = "keep_prob pre_tokens next_tokens inner_precise"
_LENGTHS = "prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync"
_BIAS = "pse_type q_start_idx kv_start_idx"
_SAVED = "softmax_max softmax_sum softmax_in attention_in"
_attention = _by_position(
    _npu.npu_fusion_attention_v2, f"query key value {_MASKS} scale {_BAND} {_LENGTHS} {_BIAS}"
)
_attention_gradients = _by_position(
    _npu.npu_fusion_attention_grad_v2,
    f"query key value dy {_MASKS} {_SAVED} scale_value {_BAND} seed offset numels {_LENGTHS} {_BIAS}",
)


def _merge_ring_steps(*args: Any, actual_seq_qlen: Tensor | None = None, layout: str = "SBH") -> list[Tensor]:
    options = {"actual_seq_qlen": actual_seq_qlen, "input_layout": layout}
    return list(
        _npu.npu_ring_attention_update(*args[:6], **options | dict(zip(options, args[6:], strict=False)))
    )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Any:
    if mode not in (0, 1) or {x.dim(), cos.dim(), sin.dim()} != {4}:
        raise RuntimeError("npu_rotary_position_embedding needs four dimensions, and a mode of 0 or 1")
    return _npu.npu_rotary_mul(x, cos, sin, "interleave" if mode else "half")


def _grouped_product(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor],
    groups: _Groups,
    group_type: int,
    list_type: int,
) -> Any:
    if isinstance(groups, list):
        groups, list_type = torch.tensor(groups).to(x[0].device, non_blocking=True), 0
    options = {"split_item": _ONE_RESULT, "group_type": group_type, "group_list_type": list_type}
    return _npu.npu_grouped_matmul(x, weight, bias=bias or None, group_list=groups, **options)


def _input_gradient(grad: list[Tensor], weight: list[Tensor], groups: _Groups, list_type: int) -> _Gradients:
    return _grouped_product(grad, [each.mT for each in weight], [], groups, _BY_ROWS, list_type), [], []


def _both_gradients(
    grad: list[Tensor], x: list[Tensor], weight: list[Tensor], groups: _Groups, list_type: int
) -> _Gradients:
    (of_weight,) = _grouped_product([x[0].mT], grad, [], groups, _BY_INNER, list_type)
    return _input_gradient(grad, weight, groups, list_type)[0], [of_weight.reshape(weight[0].shape)], []


def _add_grouped_products(x: Tensor, weight: Tensor, group_list: Tensor, grad: Tensor) -> None:
    _npu.npu_grouped_matmul_add_(grad, x, weight, group_list)


def _step_adam_w(
    weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, most: Tensor, step: Tensor, *rest: Any
) -> None:
    names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
    options = dict(zip(names, rest, strict=True))
    maxima = [most] if options["amsgrad"] else []
    torch._fused_adamw_([weight], [grad.to(weight.dtype)], [m], [v], maxima, [step], **options)


_GROUPED: dict[str, Callable[..., Any]] = {
    "npu_gmm": _grouped_product,
    "npu_gmm_backward": _both_gradients,
    "npu_gmm_backward_fusion": _input_gradient,
}
_EXTENSIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "fusion_attention_v2": {
        "npu_fusion_attention_v2": _attention,
        "npu_fusion_attention_grad_v2": lambda *args: _attention_gradients(*args)[:4],
    },
    "grouped_matmul": _GROUPED,
    "grouped_matmul_v2": _GROUPED,
    "npu_apply_fused_adamw_v2": {"npu_apply_fused_adamw_v2": _step_adam_w},
    "npu_groupmatmul_add_fp32": {"npu_groupmatmul_add_fp32": _add_grouped_products},
    "npu_matmul_add_fp32": {"npu_matmul_add_fp32": torch.ops.atb._npu_matmul_add_fp32},
    "npu_moe_token_permute": {"npu_moe_token_permute": _npu.npu_moe_token_permute},
    "npu_moe_token_unpermute": {"npu_moe_token_unpermute": _npu.npu_moe_token_unpermute},
    "npu_ring_attention_update": {"npu_ring_attention_update": _merge_ring_steps},
    "npu_rotary_position_embedding": {"npu_rotary_position_embedding": _rotate},
    "rms_norm": {"rms_norm": lambda x, gamma, epsilon=1e-6: _npu.npu_rms_norm(x, gamma, epsilon)[0]},
    "swiglu": {"swiglu": lambda x, dim=-1: _npu.npu_swiglu(x, dim)},
}


def supply(builder: ModuleType) -> None:
    """Other extensions go to the compiler, which builds those that need no toolkit."""
    compile_extension = builder.load
    # Some builders look for a further part of the toolkit before they load.
    os.environ.setdefault("ATB_HOME_PATH", os.environ["ASCEND_HOME_PATH"])

    def load(name: str, **options: Any) -> Any:
        if name not in _EXTENSIONS:
            return compile_extension(name=name, **options)
        functions = _EXTENSIONS[name].items()
        return SimpleNamespace(**{key: counted(f"mindspeed_ops::{key}")(each) for key, each in functions})

    vars(builder)["load"] = load

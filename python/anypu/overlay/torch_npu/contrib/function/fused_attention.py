"""BERT's self-attention over rows of tokens, with heads of 64. The kernels are [inputs, outputs]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...npu._format import Format, get_npu_format
from .._checks import require, warn_deprecated

_is_first_call = True


def _check_first_call(tiled: list[Tensor], plain: list[Tensor]) -> None:
    """The vendor checks no later one."""
    global _is_first_call
    was_first, _is_first_call = _is_first_call, False
    if not was_first:
        return
    tokens, mask, *kernels = tiled
    formats = [Format.FRACTAL_NZ] * len(tiled) + [Format.ND] * len(plain)
    rules = {
        "biases and the norm's weights in ND, and the rest in FRACTAL_NZ": formats
        == [*map(get_npu_format, tiled + plain)],
        "a matrix of tokens with a multiple of 32 rows": tokens.dim() == 2 and len(tokens) % 32 == 0,
        "a width of 768 or 1024": {tokens.size(-1), *map(len, kernels)} <= {768, 1024},
        "a mask of [batch, 1, length, length]": mask.shape[1:] == (1, mask.size(-1), mask.size(-1)),
    }
    for rule, holds in rules.items():
        require(holds, f"fused attention check compatibility failed: it needs {rule}", error=RuntimeError)


def _attend(
    tokens: Tensor, mask: Tensor, kernels: list[Tensor], biases: list[Tensor], scale: float, keep_prob: float
) -> Tensor:
    heads = (
        torch.addmm(bias, tokens, kernel).view(len(mask), -1, tokens.size(1) // 64, 64).transpose(1, 2)
        for kernel, bias in zip(kernels, biases, strict=True)
    )
    return torch.ops.npu.npu_fused_attention_score_fwd(*heads, mask, scale, keep_prob)[0]


def npu_fused_attention(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> Tensor:
    kernels, biases = [query_kernel, key_kernel, value_kernel], [query_bias, key_bias, value_bias]
    _check_first_call([hidden_states, attention_mask, *kernels], biases)
    return _attend(hidden_states, attention_mask, kernels, biases, scale, keep_prob)


def npu_fused_attention_with_layernorm(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> tuple[Tensor, Tensor]:
    """Also returns the normalized tokens."""
    warn_deprecated(
        "npu_fused_attention_with_layernorm", "torch_npu.npu_fusion_attention and torch.nn.LayerNorm"
    )
    kernels, biases = [query_kernel, key_kernel, value_kernel], [query_bias, key_bias, value_bias]
    _check_first_call([hidden_states, attention_mask, *kernels], [*biases, gamma, beta])
    normalized = F.layer_norm(hidden_states, gamma.shape, gamma, beta)
    return _attend(normalized, attention_mask, kernels, biases, scale, keep_prob), normalized

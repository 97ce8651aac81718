"""The operators of linear attention that vllm-ascend calls, over those in src/vendor_ops/recurrent."""

from collections.abc import Sequence
from typing import Any

import torch

from anypu._integration.substitutes import absent, counted
from torch_npu.utils._error_code import unsupported

_WHY = "its kernel is written in AscendC, and anypu has no substitute for it."

chunk_kda_fwd = absent("fla_npu.ops.ascendc.chunk_kda_fwd", _WHY)
recurrent_kda = absent("fla_npu.ops.ascendc.recurrent_kda", _WHY)


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "none", "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', but is {activation!r}")
    return activation in ("silu", "swish")


@counted("fla_npu::causal_conv1d_fn")
def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor | None = None,
    cache_indices: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int = 0,
    *,
    head_num: int = 0,
) -> torch.Tensor:
    """With `head_num`, the channels are cut into that many heads, which come before the tokens."""
    if x.dim() == 2 and query_start_loc is None:
        raise ValueError("packed tokens need query_start_loc")
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    torch.ops.anypu.causal_conv1d(
        x,
        weight,
        bias,
        conv_states,
        query_start_loc,
        cache_indices,
        has_initial_state,
        num_accepted_tokens=None,
        continues=False,
        silu=_is_silu(activation),
        skipped=[pad_slot_id, null_block_id],
        out=out,
    )
    return out.unflatten(-1, (head_num, -1)).transpose(-3, -2).contiguous() if head_num else out


@counted("fla_npu::causal_conv1d_update")
def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    query_start_loc: torch.Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int = 0,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Without `out` it overwrites `x`. `max_query_len` is a hint."""
    out = x if out is None else out
    torch.ops.anypu.causal_conv1d(
        x,
        weight,
        bias,
        conv_state,
        query_start_loc,
        conv_state_indices,
        None,
        num_accepted_tokens,
        continues=True,
        silu=_is_silu(activation),
        skipped=[null_block_id] if null_block_id >= 0 else [],
        out=out,
    )
    return out


@counted("fla_npu::recurrent_gated_delta_rule")
def recurrent_gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    state: torch.Tensor,
    *,
    beta: torch.Tensor,
    scale: float = 1.0,
    actual_seq_lengths: torch.Tensor,
    ssm_state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None = None,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
) -> Any:
    """The keywords are spelled out because callers look for them in the signature."""
    return torch.ops.anypu.recurrent_gated_delta_rule(**locals())


@counted("fla_npu::chunk_gated_delta_rule_fwd")
def chunk_gated_delta_rule_fwd(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Sequence[int] | None = None,
    chunk_indices: Sequence[int] | None = None,
    scale: float | None = None,
    use_exp2: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    disable_recompute: bool = True,
    state_v_first: bool = False,
    layout: str = "BNSD",
) -> tuple[torch.Tensor | None, ...]:
    """Gives the output in BSND, the final state, and None for eight results that only gradients need.

    The chunks, `use_exp2` and `disable_recompute` change neither of the first two.
    """
    if layout not in ("BNSD", "BSND") or allow_neg_eigval:
        raise unsupported(
            "fla_npu.ops.ascendc.chunk_gated_delta_rule_fwd",
            "its substitute takes BNSD and BSND, without allow_neg_eigval.",
        )
    if layout == "BNSD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if initial_state is None:
        sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = v.new_zeros(sequences, *v.shape[2:], k.shape[3], dtype=torch.float32)
    elif not state_v_first:
        initial_state = initial_state.mT
    scale = k.shape[3] ** -0.5 if scale is None else scale
    output, state = torch.ops.anypu.chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state,
        cu_seqlens,
        scale,
        use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel,
    )
    state = state if state_v_first else state.mT.contiguous()
    return output, state if output_final_state else None, *[None] * 8

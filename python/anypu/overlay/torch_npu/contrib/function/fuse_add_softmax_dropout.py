from collections.abc import Callable

import torch


def fuse_add_softmax_dropout(
    training: bool,
    dropout: Callable[[torch.Tensor], torch.Tensor],
    attn_mask: torch.Tensor,
    attn_scores: torch.Tensor,
    attn_head_size: int,
    p: float = 0.5,
    dim: int = -1,
) -> torch.Tensor:
    """Attention's weights, along the last dimension whatever `dim` says.

    The shapes that the fused kernel is made for drop by `training` and `p`, and the others by `dropout`.
    """
    batch, heads, queries, _ = attn_scores.shape
    scale = attn_head_size**-0.5
    if queries not in (128, 256, 384, 512) or batch * heads % 32 != 0:
        return dropout(attn_mask.add(attn_scores, alpha=scale).softmax(-1))
    return torch.ops.npu.npu_dropout_with_add_softmax(
        attn_scores, attn_mask, scale, p if training else 0, -1
    )[2]

"""fairseq's attention layer over `npu_multi_head_attention`. Tokens are rows, [batch * length, width]."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import require
from ..function import matmul_transpose
from .ensemble_dropout import NpuCachedDropout

__all__ = ["Matmul_transpose", "MultiheadAttention"]

Matmul_transpose = matmul_transpose


class _MHAConfig:
    """As with the vendor, the layer computes nothing until a program has called `set_fussion`."""

    use_fussion_mha = False

    @classmethod
    def set_fussion(cls) -> None:
        cls.use_fussion_mha = True


def _drop_blocks(p: float, block_size: int, layer: nn.Linear, _: object) -> None:
    if layer.training:
        blocks = layer.weight.data.view(-1, block_size)
        blocks.mul_(torch.dropout(blocks.new_ones(len(blocks), 1), p, True))


def _projection(inputs: int, outputs: int, bias: bool, noise: float, block_size: int) -> nn.Linear:
    """With noise, each call of the layer in training zeroes random blocks of its weight."""
    layer = nn.Linear(inputs, outputs, bias)
    if noise > 0:
        require(
            inputs % block_size == 0,
            f"{inputs} input features are no multiple of the block size {block_size}",
        )
        layer.register_forward_pre_hook(functools.partial(_drop_blocks, noise, block_size))
    return layer


class MultiheadAttention(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kdim: int | None = None,
        vdim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        self_attention: bool = False,
        encoder_decoder_attention: bool = False,
        q_noise: float = 0.0,
        qn_block_size: int = 8,
    ) -> None:
        super().__init__()
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.qkv_same_dim = embed_dim == self.kdim == self.vdim
        require(
            embed_dim % num_heads == 0,
            f"embed_dim must be divisible by num_heads, {embed_dim} by {num_heads}",
        )
        require(
            self.qkv_same_dim or not self_attention, "Self-attention needs one width for query, key and value"
        )
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.scaling = self.head_dim**-0.5
        self.dropout_prob, self.dropout_module = dropout, NpuCachedDropout(dropout, type(self).__name__)
        self.self_attention, self.encoder_decoder_attention = self_attention, encoder_decoder_attention
        self.add_zero_attn = add_zero_attn
        self.onnx_trace = self.tpu = False
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (
            _projection(inputs, embed_dim, bias, q_noise, qn_block_size)
            for inputs in (self.kdim, self.vdim, embed_dim, embed_dim)
        )
        self.bias_k, self.bias_v = (
            nn.Parameter(torch.empty(1, 1, embed_dim)) if add_bias_kv else None for _ in "kv"
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(layer.weight, 0.5**0.5 if self.qkv_same_dim else 1)
        nn.init.xavier_uniform_(self.out_proj.weight)
        if self.out_proj.bias is not None:
            nn.init.zeros_(self.out_proj.bias)
        for extra in (self.bias_k, self.bias_v):
            if extra is not None:
                nn.init.xavier_normal_(extra)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bsz: int,
        tgt_len: int,
        s_len: int,
        key_padding_mask: Tensor | None = None,
        incremental_state: object = None,
        need_weights: bool = True,
        static_kv: bool = False,
        attn_mask: Tensor | None = None,
        before_softmax: bool = False,
        need_head_weights: bool = False,
    ) -> tuple[Tensor | None, None]:
        """`key_padding_mask` is added to the scores. As with the vendor, the later arguments are unused."""
        if not _MHAConfig.use_fussion_mha:
            return None, None
        return self.multi_attn(query, key, value, key_padding_mask, bsz, tgt_len), None

    def multi_attn(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        bsz: int,
        tgt_len: int,
    ) -> Tensor:
        keys = len(key) // bsz
        dropped = self.dropout_module([(bsz, self.num_heads, tgt_len, keys), query.dtype, query.device])
        inner = self.q_proj, self.k_proj, self.v_proj
        weights = *(layer.weight for layer in inner), key_padding_mask, self.out_proj.weight
        biases = (layer.bias for layer in (*inner, self.out_proj))
        sizes = self.num_heads, self.head_dim, keys, tgt_len
        return torch.ops.npu.npu_multi_head_attention(
            query, key, value, *weights, *biases, dropped, *sizes, self.dropout_prob, True
        )[0]

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """Rows of tokens as [batch, heads, length, width]. It needs the attribute `batch_size` to be set."""
        batch: Any = self.batch_size
        return x.reshape(batch, -1, self.num_heads, self.head_dim).transpose(1, 2).contiguous()

    def apply_sparse_mask(self, attn_weights: Tensor, tgt_len: int, src_len: int, bsz: int) -> Tensor:
        """For subclasses to override."""
        return attn_weights

    def prepare_for_onnx_export_(self) -> None:
        self.onnx_trace = True

    def prepare_for_tpu_(self, **kwargs: object) -> None:
        self.tpu = True

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        """Splits an older checkpoint's joint projection into the three."""
        prefix = f"{name}." if name else ""
        for kind in ("weight", "bias"):
            if (joint := state_dict.pop(f"{prefix}in_proj_{kind}", None)) is not None:
                state_dict.update(
                    {
                        f"{prefix}{role}_proj.{kind}": part
                        for role, part in zip("qkv", joint.chunk(3), strict=True)
                    }
                )

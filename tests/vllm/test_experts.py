"""A mixture of experts in each of vLLM's modes."""

import pytest
import torch
import transformers
from harness import MODES, SIZES, assert_agrees, run_vllm, tiny_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
OPERATORS = [
    "npu_moe_gating_top_k",
    "npu_moe_init_routing_v2",
    "npu_grouped_matmul",
    "npu_moe_token_unpermute",
]


def expert_model(folder, dtype=torch.float16, **changes):
    """In float16, where rounding seldom sends a token to another expert than float32 does."""
    return tiny_model(
        folder, transformers.Qwen3MoeConfig(**SIZES | EXPERTS | {"head_dim": 128} | changes), dtype
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_mixture_of_experts(tmp_path, mode):
    reference = expert_model(tmp_path)
    assert_agrees(run_vllm(tmp_path, mode=mode, expect=OPERATORS), reference, tolerance=0.03)

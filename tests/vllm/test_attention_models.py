"""Models with other attention than the dense one's, in each of vLLM's modes."""

import pytest
import transformers
from harness import MODES, SIZES, assert_agrees, random_prompts, run_vllm, tiny_model

# Every token takes all experts, so that no near tie among them decides the result.
LATENT = SIZES | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 1,
    "topk_group": 1,
}
LATENT_OPERATORS = [
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_gather_pa_kv_cache",
    "npu_attention_update",
    "npu_transpose_batchmatmul",
    "npu_moe_gating_top_k",
]
HYBRID = SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 4,
}
HYBRID_OPERATORS = [
    "npu_fused_infer_attention_score",
    "fla_npu::causal_conv1d_fn",
    "fla_npu::causal_conv1d_update",
    "fla_npu::chunk_gated_delta_rule_fwd",
    "fla_npu::recurrent_gated_delta_rule",
]


@pytest.mark.parametrize("mode", MODES)
def test_latent_attention(tmp_path, mode):
    reference = tiny_model(tmp_path, transformers.DeepseekV3Config(**LATENT))
    expect = [*LATENT_OPERATORS, "npu_kv_rmsnorm_rope_cache", "npu_interleave_rope"]
    assert_agrees(run_vllm(tmp_path, mode=mode, expect=expect), reference)


@pytest.mark.parametrize("mode", MODES)
def test_a_hybrid_with_the_gated_delta_rule(tmp_path, mode):
    reference = tiny_model(tmp_path, transformers.Qwen3NextConfig(**HYBRID))
    # A block must be as large as a state, and only whole blocks are cached.
    engine = {"max_model_len": 384, "max_num_batched_tokens": 160}
    run = run_vllm(
        tmp_path, mode=mode, expect=HYBRID_OPERATORS, engine=engine, prompts=random_prompts(5, 280, 2)
    )
    assert_agrees(run, reference)

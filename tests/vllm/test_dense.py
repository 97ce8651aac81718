"""A dense model in each of vLLM's modes."""

import pytest
from harness import MODES, assert_agrees, dense_model, run_vllm

OPERATORS = ["npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache", "npu_swiglu", "npu_rms_norm"]


@pytest.mark.parametrize("mode", MODES)
def test_a_dense_model(tmp_path, mode):
    reference = dense_model(tmp_path)
    assert_agrees(run_vllm(tmp_path, mode=mode, expect=OPERATORS), reference)

"""Speculation with n-grams of the prompt."""

from harness import assert_agrees, dense_model, run_vllm

SPECULATION = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3, "prompt_lookup_min": 1}


def count_drafts(llm, generate):
    generate()
    generate()
    counters = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    return [counters[f"vllm:spec_decode_num_{name}_tokens"] for name in ("draft", "accepted")]


def test_drafts_are_accepted_and_rejected(tmp_path):
    reference = dense_model(tmp_path)
    engine = {"speculative_config": SPECULATION, "disable_log_stats": False}
    run = run_vllm(
        tmp_path,
        engine=engine,
        new_tokens=24,
        scenario=count_drafts,
        # docs/vllm.md explains this report.
        options=["--allow", "race@vllm/v1/worker/gpu/buffer_utils.py"],
        expect=["npu_fused_infer_attention_score"],
    )
    assert_agrees(run, reference)
    drafted, accepted = run.result
    assert 0 < accepted < drafted
    assert sum(answer.cached_tokens for answer in run.rounds[1]) > 0

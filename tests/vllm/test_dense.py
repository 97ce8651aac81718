"""A dense model in each of vLLM's modes."""

import time
from pathlib import Path

import pytest
from harness import assert_agrees, dense_model, read_report, run_vllm

OPERATORS = ["npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache", "npu_swiglu", "npu_rms_norm"]


@pytest.mark.parametrize("mode", ["eager", "graphs"])
def test_a_dense_model(tmp_path, mode):
    reference = dense_model(tmp_path)
    assert_agrees(run_vllm(tmp_path, mode=mode, expect=OPERATORS), reference)


def test_the_default_mode_and_a_second_start_from_its_cache(tmp_path):
    reference = dense_model(tmp_path)
    for is_cached in (False, True):
        run = run_vllm(tmp_path, mode="default", expect=OPERATORS)
        assert_agrees(run, reference)
        assert ("Directly load" in run.output) == is_cached


def races_so_far():
    """The report is saved every second or so, and the second save from now began after now."""
    report, deadline, saves = Path("report.json"), time.monotonic() + 300, set()
    while len(saves) < 3:
        assert time.monotonic() < deadline
        saves.add(report.stat().st_mtime_ns)
        time.sleep(0.1)
    return sum(each["count"] for each in read_report(Path())[1] if each["rule"] == "race")


def count_races(llm, generate):
    before = races_so_far()
    generate()
    generate()
    return before, races_so_far()


def test_it_races_only_while_it_warms_up(tmp_path):
    reference = dense_model(tmp_path)
    run = run_vllm(tmp_path, mode="graphs", expect=OPERATORS, scenario=count_races)
    assert_agrees(run, reference)
    at_start, at_end = run.result
    assert 0 < at_start == at_end

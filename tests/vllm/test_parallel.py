"""Tensor, pipeline and expert parallelism on two ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import assert_agrees, dense_model, run_vllm
from test_experts import expert_model

A2, A3 = "Ascend910B3", "Ascend910_9391"


@pytest.fixture(params=[A2, A3])
def card(request):
    """The arguments of run_vllm for two ranks of the chip."""
    arguments = {"chip": request.param, "ranks": 2}
    if request.param == A2:
        return arguments
    folder = Path(sys.prefix, "a3")
    subprocess.run(
        ["bash", Path(__file__).with_name("install_a3.sh"), sys.executable, folder], check=True, timeout=900
    )
    return arguments | {"variables": {"PYTHONPATH": str(folder)}}


def test_pipeline_parallelism(tmp_path, card):
    reference = dense_model(tmp_path)
    run = run_vllm(tmp_path, engine={"pipeline_parallel_size": 2}, expect=["npu_swiglu"], **card)
    assert_agrees(run, reference)
    assert run.calls["send"] == run.calls["recv"] > 0


def test_tensor_and_expert_parallelism(tmp_path, card):
    """Attention and the first layer's dense MLP are split by tensors, and the second layer by experts.

    Each of two A2 picks its experts' rows from all tokens. An A3 dispatches tokens that are 1,024 wide.
    """
    on_a3 = card["chip"] == A3
    sizes = {"hidden_size": 1024, "initializer_range": 0.03} if on_a3 else {}
    reference = expert_model(tmp_path, mlp_only_layers=[0], **sizes)
    exchange = ["npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"]
    engine = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    expect = ["npu_grouped_matmul", *(exchange if on_a3 else ["npu_moe_init_routing_v2"])]
    run = run_vllm(tmp_path, mode="graphs", engine=engine, expect=expect, **card)
    assert_agrees(run, reference, tolerance=0.03)
    assert run.calls["all_reduce"] > 0

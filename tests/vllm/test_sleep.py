import torch
from harness import assert_agrees, dense_model, run_vllm


def sleep_and_wake(llm, generate):
    generate()
    awake = torch.npu.mem_get_info()[0]
    llm.sleep(level=1)
    freed = torch.npu.mem_get_info()[0] - awake
    llm.wake_up(tags=["weights"])
    llm.wake_up(tags=["kv_cache"])
    generate()
    return freed


def test_weights_and_decode_graphs_outlast_a_sleep(tmp_path):
    reference = dense_model(tmp_path)
    run = run_vllm(
        tmp_path,
        mode="graphs",
        # vllm-ascend refuses to wake weights that it may have cast to tiles.
        engine={"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}},
        scenario=sleep_and_wake,
        expect=["npu_fused_infer_attention_score", "vllm_ascend_C", "acl"],
    )
    assert_agrees(run, reference)
    # The cache takes most of the engine's 0.3 GiB.
    assert run.result > 0.2 * 2**30

"""Megatron with MindSpeed, and MindSpeed-LLM: fused and parallel, against one rank that is neither."""

import functools
from pathlib import Path

import pytest
from training import STEPS, assert_follows, train

COMMON = """
    --use-mcore-models --transformer-impl local --num-layers 2 --hidden-size 128 --ffn-hidden-size 256
    --num-attention-heads 4 --group-query-attention --num-query-groups 2 --seq-length 64
    --max-position-embeddings 64 --position-embedding-type rope --normalization RMSNorm --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --init-method-std 0.08 --bf16 --micro-batch-size 1 --global-batch-size 4 --lr 1e-3
    --lr-decay-style constant
    --mock-data --tokenizer-type NullTokenizer --vocab-size 4351 --num-workers 0 --eval-iters 0
    --eval-interval 1000 --log-interval 1 --no-masked-softmax-fusion --ckpt-format torch_dist
"""
EXPERTS = """
    --num-experts 4 --moe-router-topk 2 --moe-router-load-balancing-type none
    --moe-token-dispatcher-type alltoall
"""
PLAIN = "--no-gradient-accumulation-fusion --no-rope-fusion --no-bias-swiglu-fusion"
FUSED = "--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb"
FUSED_OPERATORS = ["npu_rms_norm", "npu_swiglu", "npu_rotary_position_embedding", "npu_matmul_add_fp32"]

TENSOR = "--tensor-model-parallel-size 2 --sequence-parallel"
PIPELINE = "--pipeline-model-parallel-size 2"
RING = "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo --use-fused-ring-attention-update"
BY_EXPERT = "--expert-model-parallel-size 2 --moe-grouped-gemm"
SWAPPED = "--use-distributed-optimizer --swap-optimizer"


@pytest.fixture(scope="module", params=["mindspeed", "llm"])
def pretrain(request, checkout, tmp_path_factory):
    """Gives a function that trains a model from its first checkpoint, and one for the reference."""
    paths = [checkout("MEGATRON"), checkout("MINDSPEED")]
    script = [Path(__file__).with_name("pretrain_with_mindspeed.py"), paths[0] / "pretrain_gpt.py"]
    if request.param == "llm":
        paths.append(checkout("MINDSPEED_LLM"))
        script = [paths[2] / "pretrain_gpt.py"]

    def run(ranks, options, expect=()):
        command = [*script, *COMMON.split(), *options.split()]
        return train(tmp_path_factory.mktemp(request.param), ranks, command, paths=paths, expect=expect)

    @functools.cache
    def start_of(model):
        folder = tmp_path_factory.mktemp("checkpoint")
        run(1, f"{model} {PLAIN} --train-iters 1 --save {folder} --save-interval 1 --no-save-optim")
        return f"{model} --train-iters {STEPS} --load {folder} --finetune"

    @functools.cache
    def from_start(model, ranks, options, *expect):
        return run(ranks, f"{start_of(model)} {options}", expect)

    return from_start


@pytest.mark.parametrize(
    ("model", "ranks", "options", "expect"),
    [
        pytest.param("", 4, f"{TENSOR} {PIPELINE}", ["npu_fusion_attention", "send"], id="tensor-pipeline"),
        pytest.param("", 2, RING, ["npu_fusion_attention", "npu_ring_attention_update"], id="ring"),
        pytest.param(EXPERTS, 2, f"{BY_EXPERT} --use-distributed-optimizer", ["npu_gmm"], id="experts"),
        pytest.param("", 2, SWAPPED, ["npu_apply_fused_adamw_v2"], id="swapped-optimizer"),
    ],
)
def test_the_losses_of_one_rank(pretrain, model, ranks, options, expect):
    reference = pretrain(model, 1, PLAIN)
    assert_follows(pretrain(model, ranks, f"{FUSED} {options}", *FUSED_OPERATORS, *expect), reference)

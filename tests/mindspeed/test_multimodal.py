"""MindSpeed-MM's FSDP2 trainer with a tiny Qwen3-VL, against transformers' own model on the CPU."""

from pathlib import Path

import pytest
import torch
import transformers
import yaml
from training import STEPS, Curve, assert_follows, train

BATCH, LENGTH, RATE = 2, 32, 1e-3
IMAGE, IMAGE_START, PATCH = 250, 251, 4


def tiny_model(choices):
    text = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.06}
    text |= {"num_experts": 4, "num_experts_per_tok": choices, "moe_intermediate_size": 64}
    text |= {
        "rope_scaling": {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    }
    vision = {
        "depth": 2,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 128,
    }
    vision |= {"patch_size": PATCH, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
    torch.manual_seed(0)
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision, **tokens)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def random_sample():
    """An image of 8 by 4 patches becomes 8 tokens."""
    ids = torch.randint(IMAGE, (1, LENGTH))
    ids[0, 2], ids[0, 3:11] = IMAGE_START, IMAGE
    image = {"pixel_values": torch.randn(32, 3 * 2 * PATCH**2), "image_grid_thw": torch.tensor([[1, 8, 4]])}
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(ids >= IMAGE, -100),
        "attention_mask": ids.ge(0).long(),
    } | image


def on_the_cpu(model, samples):
    optimizer, curve = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0), Curve([], [])
    for step in range(STEPS):
        loss = sum(model(**sample).loss for sample in samples[step * BATCH :][:BATCH]) / BATCH
        loss.backward()
        curve.losses.append(loss.item())
        curve.gradient_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    return curve


def configuration(folder, parallel):
    layers = "model.language_model.layers.{*}"
    sharded = {
        "apply_modules": ["model.visual", layers, "lm_head"],
        "param_dtype": "bf16",
        "reduce_dtype": "fp32",
    }
    plans = {"fsdp_plan": sharded, "ep_plan": {"apply_modules": [f"{layers}.mlp.experts"]}}
    steps = {"micro_batch_size": 1, "gradient_accumulation_steps": 1, "train_iters": STEPS}
    optimizer = {
        "lr": RATE,
        "lr_decay_style": "constant",
        "weight_decay": 0,
        "clip_grad": 1,
        "adam_fused": True,
    }
    model = {"model_id": "qwen3_vl_moe", "model_name_or_path": str(folder)}
    # It must be valid, although train_multimodal.py brings its own samples.
    loader = {"dataloader_mode": "sampler", "sampler_type": "BaseRandomBatchSampler"}
    loader |= {"shuffle": False, "drop_last": True, "pin_memory": False}
    data = {"dataset_param": {"dataset_type": "huggingface"}, "dataloader_param": loader}
    return {
        "data": data,
        "parallel": {"fully_shard_parallel_size": "auto"} | plans | parallel,
        "model": model | {"attn_implementation": "flash_attention_2"},
        "features": {
            "loss_cfg": {"loss_type": "default"},
            "recompute": True,
            "recompute_plan": {"apply_modules": [layers]},
        },
        "training": steps | optimizer | {"plugin": ["mindspeed_mm/fsdp/models/qwen3vl"]},
    }


@pytest.mark.parametrize(
    ("ranks", "choices", "parallel", "expect"),
    [
        pytest.param(2, 2, {"expert_parallel_size": 2}, ["npu_grouped_matmul"], id="experts"),
        # Every token takes all experts, so that no near tie among them decides the result.
        pytest.param(4, 4, {"ring_attention_size": 2}, ["send"], id="ring"),
    ],
)
def test_the_losses_of_transformers(tmp_path, checkout, ranks, choices, parallel, expect):
    model = tiny_model(choices)
    model.save_pretrained(tmp_path)
    samples = [random_sample() for _ in range(STEPS * BATCH)]
    torch.save(samples, tmp_path / "samples.pt")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(configuration(tmp_path, parallel)))
    curve = train(
        tmp_path,
        ranks,
        [Path(__file__).with_name("train_multimodal.py"), "job.yaml"],
        paths=[checkout("MINDSPEED"), checkout("MINDSPEED_MM")],
        expect=["npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", *expect],
        NON_MEGATRON="true",
    )
    assert_follows(curve, on_the_cpu(model, samples))

"""transformers reaches npu_fusion_attention through `attn_implementation="flash_attention_2"`."""

import copy

import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Large enough for attention to matter.
    "initializer_range": 0.1,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    ),
}


def train(config, attention, batch):
    """The losses of five steps, the first gradient, and the operators that the first step called."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.bfloat16
    ).npu()
    with torch.autograd.profiler.profile() as profile:
        model(**batch).loss.backward()
    gradient = torch.cat([weight.grad.flatten().float() for weight in model.parameters()])
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, gradient, {event.name for event in profile.function_events}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("lengths", [(40, 40, 40), (40, 23, 7)], ids=["unpadded", "padded"])
def test_flash_attention_trains_like_eager(name, lengths):
    tokens = torch.randint(128, (3, 40), generator=torch.Generator().manual_seed(0))
    present = torch.arange(40) < torch.tensor(lengths)[:, None]
    batch = {"input_ids": tokens, "attention_mask": present.long(), "labels": tokens.where(present, -100)}
    batch = {key: value.npu() for key, value in batch.items()}

    losses, gradient, called = train(CONFIGS[name], "flash_attention_2", batch)
    expected_losses, expected_gradient, _ = train(CONFIGS[name], "eager", batch)
    assert {"npu::npu_fusion_attention", "npu::npu_fusion_attention_grad"} <= called
    assert losses == pytest.approx(expected_losses, rel=0.01) and losses[-1] < 0.8 * losses[0]
    assert torch.cosine_similarity(gradient, expected_gradient, dim=0) > 0.995

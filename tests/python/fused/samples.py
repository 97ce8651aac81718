"""One valid call of every operator."""

import torch

from fused.checking import leaf


def samples():
    """Yields (name, args, kwargs), with CPU tensors. The first dimensions divide by 2."""
    r = torch.randn
    places = torch.randperm(8).int()
    target = torch.tensor([0, 5, -100, 2])
    statistics = {name: torch.rand(2, 4, 6, 8) + 3 for name in ("softmax_max", "softmax_sum")}
    grouping = {"group_list": torch.tensor([1, 4]), "split_item": 2, "group_type": 0}
    state = {name: torch.rand(4, 2) for name in ("var", "m", "v")}
    causal = {"atten_mask": torch.ones(6, 6, dtype=torch.bool).triu(1), "scale": 0.5}

    yield "npu_rms_norm", (leaf(4, 2, 8), leaf(8)), {}
    yield "npu_rms_norm_backward", (r(4, 8), r(4, 8), r(8), r(4, 1)), {}
    yield "npu_add_rms_norm", (leaf(4, 8), leaf(4, 8), leaf(8)), {}
    yield "npu_rotary_mul", (leaf(2, 4, 6, 8), r(1, 1, 6, 8), r(1, 1, 6, 8)), {}
    yield "npu_rotary_mul", (leaf(2, 4, 6, 8), leaf(2, 1, 6, 8), leaf(1, 1, 6, 8), "interleave"), {}
    yield "npu_rotary_mul_backward", (r(2, 4, 8), r(2, 4, 8), r(2, 1, 8), r(1, 4, 8)), {}
    yield "npu_swiglu", (leaf(4, 8),), {}
    yield "npu_swiglu_backward", (r(4, 4), r(4, 8)), {}
    yield "npu_geglu", (leaf(4, 8),), {}
    yield "npu_geglu_grad", (r(4, 4), r(4, 8), r(4, 4)), {}
    yield "fast_gelu", (leaf(4, 8),), {}
    yield "npu_fast_gelu", (leaf(4, 8),), {}
    yield "npu_fast_gelu_backward", (r(4, 8), r(4, 8)), {}
    yield "npu_dtype_cast", (leaf(4, 8), torch.float16), {}
    yield "dropout_with_byte_mask", (leaf(4, 8), 0.5, False), {}
    for reduction, size in (("none", 4), ("sum", 1), ("mean", 1)):
        yield "npu_cross_entropy_loss", (leaf(4, 6), target), {"reduction": reduction}
        yield "npu_cross_entropy_loss_backward", (r(size), r(4, 6), target), {"reduction": reduction}
    yield "npu_moe_token_permute", (leaf(4, 6), torch.randint(3, (4, 2))), {}
    yield "npu_moe_token_permute_grad_v2", (r(8, 6), places, 4, torch.float32, 2), {}
    yield "npu_moe_token_unpermute", (leaf(8, 6), places, leaf(4, 2)), {}
    yield (
        "npu_moe_token_unpermute_grad_v2",
        (r(4, 6), places, 8, torch.float32, r(4, 2)),
        {"permuted_tokens": r(8, 6)},
    )
    yield "npu_moe_init_routing_v2", (r(4, 6), torch.randint(3, (4, 2)).int()), {"expert_num": 3}
    yield "npu_grouped_matmul", ([r(4, 6)], [r(2, 6, 8)]), grouping
    yield "npu_grouped_matmul", ([r(6, 4)], [r(4, 8)]), grouping | {"group_type": 2}
    yield "npu_grouped_matmul.List", ([r(4, 6), r(2, 4)], [r(6, 8), r(4, 2)]), {}
    yield "npu_fusion_attention", (leaf(2, 6, 4, 8), leaf(2, 6, 2, 8), leaf(2, 6, 2, 8), 4, "BSND"), causal
    yield (
        "npu_fusion_attention_grad",
        (*r(4, 6, 2, 8).clone(), 4, "SBH"),
        statistics | {"attention_in": r(6, 2, 8), "pse": r(1, 4, 6, 6), "sink": r(4)},
    )
    yield "npu_sign_bits_pack", (r(32), 2), {}
    yield "npu_sign_bits_unpack", (torch.arange(4, dtype=torch.uint8), 2, torch.float32), {}
    yield "npu_dynamic_mx_quant", (r(4, 70),), {}
    yield "npu_apply_adam.out", (0.9, 0.9, 0.1, 0.9, 0.9, 1e-8, r(4, 2), False, False), state
    yield "npu_apply_adam_w.out", (0.9, 0.9, 0.1, 0.1, 0.9, 0.9, 1e-8, r(4, 2), None, False, False), state


def overload(name):
    base, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.npu, base), variant or "default")


with torch.random.fork_rng(devices=[]):
    torch.default_generator.manual_seed(0)
    SAMPLES = list(samples())
NAMES = [name for name, _, _ in SAMPLES]

import torch

import torch_npu
from fused.calls import (
    bf16,
    f16,
    f32,
    i32,
    i64,
    lazily,
    numbers,
    ones,
    ops,
    tiled,
    vary,
    with_value,
)
from fused.narrow import e4m3, in_tiles, integers, scales

OPTIONS = {
    "npu::npu_moe_init_routing_v2": {"expert_num": 9},
    "npu::npu_moe_init_routing": {"active_num": 3},
}
SIZES = {
    "npu::npu_moe_token_permute": {"choices": 2},
    "npu::npu_moe_token_unpermute": {"rows": 12},
    "npu::npu_moe_gating_top_k_softmax": {"k": 2, "experts": 6},
}
SPLITS = {
    **dict.fromkeys(["npu_moe_token_permute", "npu_moe_token_permute_grad_v2"], (1,)),
    **dict.fromkeys(["npu_moe_token_unpermute", "npu_moe_token_unpermute_grad_v2"], (1, 1)),
    "npu_grouped_matmul": (2, 2, 1),
    "npu_grouped_matmul.List": (3, 2),
}


def written_by_hand():
    r = torch.randn
    grouping = {"group_list": torch.tensor([1, 4]), "split_item": 2, "group_type": 0}
    yield "npu_grouped_matmul", {"x": [r(4, 6)], "weight": [r(2, 6, 8)]} | grouping
    yield "npu_grouped_matmul", {"x": [r(6, 4)], "weight": [r(4, 8)]} | grouping | {"group_type": 2}
    yield "npu_grouped_matmul", {"x": [r(4, 6)], "weight": [r(2, 6, 8)], "bias": [r(2, 8)]} | grouping
    yield "npu_grouped_matmul.List", {"x": [r(4, 6), r(2, 4)], "weight": [r(6, 8), r(4, 2)]}
    yield "npu_grouped_matmul.List", {"x": [r(4, 6)], "weight": [r(2, 6, 8)], "group_list": [1, 4]}

    ends, places = torch.tensor([1, 4]), torch.randperm(8).int()
    gated = {
        "x": integers(4, 6),
        "weight": [integers(2, 6, 8)],
        "weight_scale": [scales(2, 8)],
        "x_scale": scales(4),
    }
    yield "npu_grouped_matmul_swiglu_quant_v2", gated | {"group_list": ends}
    dequant = {"x": r(4, 6).half(), "quantized_weight": integers(2, 8, 6), "weight_scale": scales(2, 8)}
    yield "npu_quant_grouped_matmul_dequant", dequant | {"group_list": ends}
    rows = {
        "expanded_permuted_rows": r(8, 6),
        "skip1": r(4, 6),
        "skip2": None,
        "bias": r(3, 6),
        "scales": r(4, 2),
    }
    rows |= {"expanded_src_to_dst_row": places, "export_for_source_row": places.view(4, 2) % 3}
    yield "npu_moe_finalize_routing", rows

    choices = places.view(4, 2) % 3
    yield "npu_moe_gating_top_k", {"x": r(4, 6), "k": 2, "bias": r(6), "norm_type": 1, "out_flag": True}
    yield (
        "npu_moe_gating_top_k_backward",
        {"x_norm": torch.rand(4, 6), "grad_y": r(4, 2), "expertIdx": choices, "norm_type": 1},
    )
    yield "npu_moe_gating_top_k_softmax_v2", {"x": r(4, 6), "k": 2, "output_softmax": True}
    yield "atb::_npu_group_topk", {"self": r(4, 6).half(), "k": 1, "group_num": 2}
    yield (
        "npu_moe_init_routing_quant",
        {"x": r(4, 6), "expert_idx": choices, "expert_num": 3, "expert_tokens_num_mode": 2},
    )
    counts = torch.tensor([[1, 2], [1, 0]])
    yield (
        "npu_moe_re_routing",
        {"tokens": r(4, 6).half(), "expert_token_num_per_rank": counts, "per_token_scales": scales(4)},
    )
    copies = torch.tensor([[1, 0, 0], [2, 1, 3], [1, 2, 0]]).int()
    pruning = {"expert_scales": torch.rand(4, 2), "pruning_threshold": torch.rand(2), "balance_mode": 1}
    yield "npu_moe_update_expert", {"expert_ids": choices, "eplb_table": copies} | pruning
    stack = {"weight": gated["weight"][0], "weight_scale": scales(2, 8), "group_list": ends}
    yield "npu_grouped_matmul_swiglu_quant", gated | stack
    routed = {"logit": scales(4), "row_index": torch.tensor([1, 0, 1, 2]), "shared_input": r(2, 8).bfloat16()}
    routed |= {
        "x": integers(4, 6),
        "w": integers(2, 6, 8),
        "scale": scales(2, 8),
        "pertoken_scale": scales(4),
    }
    yield "npu_grouped_matmul_finalize_routing", routed | {"group_list": torch.tensor([1, 3])}
    factors = {
        "x1": torch.randint(64, (4, 6)).byte().T,
        "x2": torch.randint(64, (4, 8)).byte(),
        "group_list": ends,
    }
    factors |= {"x1_dtype": torch_npu.hifloat8, "x2_dtype": torch_npu.hifloat8, "x2_scale": scales(2, 8)}
    yield "npu_add_quant_gmm", factors | {"input": r(2, 6, 8)}
    yield "npu_add_quant_gmm_", factors | {"input": r(2, 6, 8)}


def by_rows(dtype=f16, groups=2, x=None, weight=None, ends=i64, **options):
    x = ones(groups, 16, dtype=dtype) if x is None else x
    weight = ones(groups, 16, 16, dtype=dtype) if weight is None else weight
    options = {"split_item": 2, "group_type": 0, "group_list": numbers(range(1, groups + 1), ends)} | options
    return ops.npu_grouped_matmul([x], [weight], **options)


def quantized(dtype=torch.int8, scale=f32):
    return by_rows(dtype, scale=[ones(2, 16, dtype=scale)], output_dtype=f16)


def gated(dtype=torch.int8, place=in_tiles, **options):
    weight = place(ones(2, 32, 32, dtype=dtype))
    given = [weight], [ones(2, 32, dtype=f32)], ones(2, dtype=f32), numbers([1, 2])
    return ops.npu_grouped_matmul_swiglu_quant_v2(ones(2, 32, dtype=dtype), *given, **options)


def by_tokens(x):
    return ops.npu_grouped_matmul([x], [ones(4, 8)], group_list=numbers([2, 4]), split_item=2, group_type=2)


def separately(count=2, first=None, split_item=0):
    weights = [ones(2, 4) if first is None else first] + [ones(2, 4)] * (count - 1)
    return ops.npu_grouped_matmul([ones(2, 2)] * count, weights, split_item=split_item, group_type=-1)


def by_list(weights, dtype=f16):
    return ops.npu_grouped_matmul([ones(2, 4, dtype=dtype)], weights, group_list=[1, 2], split_item=2)


def route(dtype=f16, experts=i32, **options):
    return ops.npu_moe_init_routing_v2(
        ones(2, 8, dtype=dtype), numbers([[0], [1]], experts), **{"expert_num": 2} | options
    )


def unpermute_backward(choices):
    rows, order = ones(choices, 2), numbers(range(choices), i32)
    return ops.npu_moe_token_unpermute_grad_v2(
        ones(1, 2), order, choices, f16, ones(1, choices), False, None, rows
    )


def gated_backward(norm_type):
    return ops.npu_moe_gating_top_k_backward(
        ones(1, 2, dtype=f32), ones(1, 1), numbers([[0]], i32), norm_type=norm_type
    )


def trained_gate(out_flag):
    ops.npu_moe_gating_top_k(ones(2, 4).requires_grad_(), 2, norm_type=1, out_flag=out_flag)[
        0
    ].sum().backward()


def first_gated_product(laid_out):
    x, weight = ones(2, 32, dtype=torch.int8), laid_out(ones(1, 32, 32, dtype=torch.int8))
    return ops.npu_grouped_matmul_swiglu_quant(
        x, weight, numbers([2]), ones(1, 32, dtype=f32), ones(2, dtype=f32)
    )


def finalized_product(dtype):
    x, weight = ones(2, 4, dtype=dtype), ones(1, 4, 4, dtype=dtype)
    return ops.npu_grouped_matmul_finalize_routing(
        x, weight, numbers([2]), scale=ones(1, 4, dtype=f32), row_index=numbers([0, 1])
    )


CASES = {
    "npu_moe_gating_top_k_backward softmax": with_value(gated_backward, 0, 1),
    "npu_moe_gating_top_k.backward scores": with_value(trained_gate, False, True),
    "npu_moe_re_routing list": with_value(
        lambda kind: ops.npu_moe_re_routing(ones(2, 4), numbers([[2]]), idx_type=kind), 1, 0
    ),
    "npu_grouped_matmul_swiglu_quant tiles": with_value(first_gated_product, torch.detach, in_tiles),
    "npu_grouped_matmul_finalize_routing narrow-floats": with_value(finalized_product, e4m3, torch.int8),
    "npu_grouped_matmul.default list": vary(by_rows, "ends", i32, i64),
    "npu_grouped_matmul.default groups": vary(by_rows, "groups", 1025, 1024),
    "npu_grouped_matmul tensors": vary(separately, "count", 129, 128),
    "npu_grouped_matmul bias": with_value(lambda dtype: by_rows(bias=[ones(2, 16, dtype=dtype)]), f32, f16),
    "npu_grouped_matmul output": vary(by_rows, "output_dtype", f32, f16),
    "npu_grouped_matmul.default contraction": lazily(
        by_tokens, "x", lambda: ones(8, 4), lambda: ones(4, 8).t()
    ),
    "npu_grouped_matmul transposed": lazily(
        by_rows, "x", lambda: ones(16, 2).t(), lambda: ones(2, 32)[:, ::2]
    ),
    "npu_grouped_matmul mixed-weights": (lambda: separately(first=ones(4, 2).t()), by_rows),
    "npu_grouped_matmul inner": lazily(
        by_rows, "weight", lambda: ones(2, 16, 65536), lambda: ones(2, 65536, 16).mT
    ),
    "npu_grouped_matmul.default ungrouped": (lambda: separately(split_item=2), by_rows),
    "npu_grouped_matmul.default many-results": vary(by_rows, "split_item", 0, 3),
    "npu_grouped_matmul.default pairs": (
        lambda: by_rows(group_list=numbers([[0, 1], [1, 1]]), group_list_type=2),
        lambda: by_rows(group_list=numbers([1, 1]), group_list_type=1),
    ),
    "npu_grouped_matmul tiles": lazily(by_rows, "weight", lambda: tiled(2, 16, 24), lambda: tiled(2, 16, 32)),
    "npu_grouped_matmul.List float32": with_value(
        lambda dtype: by_list([ones(4, 4, dtype=dtype)] * 2, dtype), f32, f16
    ),
    "npu_grouped_matmul.List stacked": with_value(
        lambda part: by_list(part(ones(2, 4, 4))), lambda x: [x], list
    ),
    "npu_grouped_matmul inference-card": vary(by_rows, "dtype", f32, f16),
    "npu_grouped_matmul narrow-floats": vary(quantized, "dtype", e4m3, torch.int8),
    "npu_grouped_matmul scale": vary(quantized, "scale", bf16, f32),
    "npu_grouped_matmul_swiglu_quant_v2 narrow-floats": vary(gated, "dtype", e4m3, torch.int8),
    "npu_grouped_matmul_swiglu_quant_v2 dequantized": vary(
        gated, "dequant_dtype", torch.int32, torch.float32
    ),
    "npu_grouped_matmul_swiglu_quant_v2 tiles": vary(gated, "place", torch.clone, in_tiles),
    "npu_moe_init_routing_v2 microscaling": vary(route, "quant_mode", 3, 1),
    "npu_moe_compute_expert_tokens experts": with_value(
        lambda count: ops.npu_moe_compute_expert_tokens(numbers([0], i32), count), 2049, 2048
    ),
    "npu_moe_init_routing_v2 experts": vary(route, "experts", i64, i32),
    "npu_moe_init_routing_v2 scale": lazily(route, "scale", lambda: ones(2), lambda: ones(2, dtype=f32)),
    "npu_moe_init_routing_v2 tokens": vary(route, "dtype", torch.int8, f32),
    "npu_moe_init_routing_v2 no-experts": vary(route, "expert_num", -1, 2),
    "npu_moe_init_routing_v2 many-experts": vary(route, "expert_num", 5121, 5120, expert_tokens_num_type=2),
    "npu_moe_init_routing_v2 padding": vary(route, "expert_capacity", 3, 2, drop_pad_mode=1),
    "npu_moe_init_routing_v2 counts": (route, lambda: ops.npu_rms_norm(ones(2, 16), ones(16))),
    "npu_moe_token_permute choices": with_value(
        lambda choices: ops.npu_moe_token_permute(ones(1, 2), numbers([[0] * choices])), 513, 512
    ),
    "npu_moe_token_unpermute indices": with_value(
        lambda dtype: ops.npu_moe_token_unpermute(ones(2, 2), numbers([1, 0], dtype)), i64, i32
    ),
    "npu_moe_token_unpermute_grad_v2 choices": vary(unpermute_backward, "choices", 513, 512),
}
MISSING = [(lambda: ops.npu_moe_gating_top_k(ones(2, 4), 1), {"310P"})]

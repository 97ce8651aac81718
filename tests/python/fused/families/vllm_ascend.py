import torch

from fused.calls import f32, numbers, ones, with_value
from fused.narrow import in_tiles, integers, scales

OPTIONS = {
    "_C_ascend::moe_gating_top_k": {"k_group": 1, "group_count": 1, "out_flag": False}
    | {"routed_scaling_factor": 1.0, "eps": 1e-20},
    "_C_ascend::npu_moe_init_routing_custom": {"expert_num": 9, "quant_mode": 1},
}
SIZES = {"_C_ascend::moe_gating_top_k": {"k": 2, "experts": 6}}
GATED = "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"


def written_by_hand():
    weight, scale = integers(2, 6, 8), scales(2, 8)
    rows = {"x": integers(4, 6), "x_scale": scales(4), "group_list": torch.tensor([1, 4])}
    yield GATED, rows | {"weight": weight, "weight_scale": scale}
    yield (
        GATED + "_tensor_list",
        rows | {"weight": [*map(torch.clone, weight)], "weight_scale": [*map(torch.clone, scale)]},
    )
    yield (
        "_C_ascend::npu_dequant_swiglu_quant",
        {"x": integers(4, 8).int(), "weight_scale": scales(8), "quant_mode": 1},
    )

    wide, narrow = torch.randn(4, 8).half(), torch.randn(4, 2)
    shrink = {"x": wide, "weight": torch.randn(3, 2, 8).half(), "y": narrow, "scale": 0.5}
    expand = {
        "x": narrow,
        "weight": torch.randn(3, 5, 2).half(),
        "y": wide,
        "slice_offset": 1,
        "slice_size": 5,
    }
    by_row = {"indices": torch.tensor([2, -1, 0, 0])}
    by_sequence = {"lora_indices": torch.tensor([2, 0]), "seq_len": torch.tensor([1, 3])}
    for step, arguments in (("shrink", shrink), ("expand", expand)):
        yield f"_C_ascend::bgmv_{step}", arguments | by_row
        yield f"_C_ascend::sgmv_{step}", arguments | by_sequence


def gated(place):
    x, weight = ones(2, 32, dtype=torch.int8), place(ones(2, 32, 32, dtype=torch.int8))
    given = ones(2, 32, dtype=f32), ones(2, dtype=f32), numbers([1, 2])
    return torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz(x, weight, *given)


CASES = {f"{GATED} tiles": with_value(gated, torch.clone, in_tiles)}

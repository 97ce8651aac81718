import torch

from fused.calls import GROUP, ones, ops, with_value


def written_by_hand():
    product = {"x2": torch.randn(8, 6).half(), "hcom": GROUP}
    x = torch.randn(4, 8).half()
    yield "npu_mm_all_reduce_base", product | {"x1": x, "bias": torch.randn(6).half()}
    for name in ("npu_mm_reduce_scatter_base", "npu_all_gather_base_mm", "npu_quant_mm_reduce_scatter"):
        yield name, product | {"input": x, "world_size": 1}

    experts = {"group_ep": GROUP, "ep_world_size": 1, "ep_rank_id": 0, "moe_expert_num": 3}
    experts["expert_ids"] = torch.tensor([[2, 0], [1, 2]]).int()
    yield "npu_moe_distribute_dispatch", experts | {"x": x[:2]}
    yield "npu_moe_distribute_dispatch_v2", experts | {"x": x[:2], "quant_mode": 2}
    places = torch.tensor([2, 0, 1, 3]).int()
    experts |= {
        "expand_x": x,
        "ep_send_counts": torch.tensor([1, 2, 4]).int(),
        "expert_scales": torch.rand(2, 2),
    }
    yield "npu_moe_distribute_combine", experts | {"expand_idx": places}
    yield "npu_moe_distribute_combine_v2", experts | {"assist_info_for_combine": places}


CASES = {
    "npu_mm_all_reduce_base empty": with_value(
        lambda rows: ops.npu_mm_all_reduce_base(ones(rows, 4), ones(4, 4), GROUP), 0, 1
    ),
}
MISSING = [(lambda: ops.npu_mm_all_reduce_base(ones(2, 4), ones(4, 4), GROUP), {"A3"})]
# They take several processes. test_limits.py has the first, and test_communication.py the others.
ELSEWHERE = [
    "npu_mm_all_reduce_base ranks",
    *(f"npu_mm_reduce_scatter_base {name}" for name in ("ranks", "quantized", "inner")),
    "npu_quant_mm_reduce_scatter ranks",
    *(f"npu_moe_distribute_dispatch_v2 {name}" for name in ("sizes", "microscaling")),
]

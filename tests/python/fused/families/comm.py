import torch

import torch_npu
from fused.calls import GROUP, ones, ops, with_value
from fused.narrow import integers, scales


def written_by_hand():
    product = {"x2": torch.randn(8, 6).half(), "hcom": GROUP}
    x = torch.randn(4, 8).half()
    yield "npu_mm_all_reduce_base", product | {"x1": x, "bias": torch.randn(6).half()}
    for name in (
        "npu_mm_reduce_scatter_base",
        "npu_all_gather_base_mm",
        "npu_quant_mm_reduce_scatter",
        "npu_all_gather_quant_mm",
    ):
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
    norm = {"expand_idx": places, "residual_x": torch.randn(2, 1, 8).half(), "gamma": torch.randn(8).half()}
    yield "npu_moe_distribute_combine_add_rms_norm", experts | norm
    yield "_npu_distribute_barrier", {"x_ref": x, "group": GROUP, "world_size": 1}

    traded = product | {"x1": x, "world_size": 1, "bias": torch.randn(6)}
    yield "npu_all_to_all_matmul", traded
    yield "npu_matmul_all_to_all", traded
    traded = traded | {"x2": integers(8, 6), "x2_scale": scales(6)}
    yield "npu_all_to_all_quant_matmul", traded | {"x1_quant_dtype": torch.int8}
    yield "npu_quant_matmul_all_to_all", traded | {"x1": integers(4, 8), "x1_scale": scales(4)}

    counts = {"hcom": GROUP, "ep_world_size": 1, "send_counts": [1, 3], "recv_counts": [1, 3]}
    halves = {
        "gmm_x": x,
        "gmm_weight": torch.randn(2, 8, 6).half(),
        "mm_x": x[:2],
        "mm_weight": product["x2"],
    }
    yield "npu_alltoallv_gmm", counts | halves | {"permute_out_flag": True}
    yield "npu_gmm_alltoallv", counts | halves
    quantized = counts | {"gmm_y_dtype": torch.float16}
    for name, shape in ("gmm_x", (4, 8)), ("gmm_weight", (2, 8, 6)):
        quantized |= {name: torch.randint(64, shape).byte(), f"{name}_scale": scales(1)}
        quantized |= {f"{name}_dtype": torch_npu.hifloat8, f"{name}_quant_mode": 1}
    yield "npu_alltoallv_quant_gmm", quantized
    yield "npu_quant_gmm_alltoallv", quantized


CASES = {
    "npu_mm_all_reduce_base empty": with_value(
        lambda rows: ops.npu_mm_all_reduce_base(ones(rows, 4), ones(4, 4), GROUP), 0, 1
    ),
}
MISSING = [(lambda: ops.npu_mm_all_reduce_base(ones(2, 4), ones(4, 4), GROUP), {"A3"})]
# They take several processes. See test_limits.py, test_communication.py and test_exchanges.py.
ELSEWHERE = [
    "npu_mm_all_reduce_base ranks",
    *(f"npu_mm_reduce_scatter_base {name}" for name in ("ranks", "quantized", "inner")),
    "npu_quant_mm_reduce_scatter ranks",
    "npu_all_to_all_matmul ranks",
    "npu_quant_gmm_alltoallv ranks",
    *(f"npu_moe_distribute_dispatch_v2 {name}" for name in ("sizes", "microscaling", "static")),
    "npu_moe_distribute_combine_v2 microscaling",
    "npu_moe_distribute_combine servers",
]

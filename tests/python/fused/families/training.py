import torch

from fused.calls import f32, numbers, ones, ops, vary, with_value

SPLITS = {"npu_ring_attention_update": (2, 0), "npu_grouped_matmul_add_": (1,)}


def written_by_hand():
    r = torch.randn
    heads = {"query": r(2, 6, 4, 8), "key": r(2, 6, 2, 8), "value": r(2, 6, 2, 8)}
    heads |= {"head_num": 4, "input_layout": "BSND", "query_rope": r(2, 6, 4, 2), "key_rope": r(2, 6, 2, 2)}
    yield "npu_fusion_attention_v2", heads | {"scale": 0.5}
    given = {name: r(6, 2, 8) for name in ("query", "key", "value", "dy", "attention_in")}
    given |= {name: torch.rand(2, 4, 6, 8) + 3 for name in ("softmax_max", "softmax_sum")}
    yield (
        "npu_fusion_attention_grad_v2",
        given | {"head_num": 4, "input_layout": "SBH", "pse": r(4), "pse_type": 2},
    )

    def steps(output, statistics):
        parts = {"attn_out": output, "softmax_max": statistics, "softmax_sum": statistics}
        return {
            f"{step}_{name}": torch.rand(shape) for step in ("prev", "cur") for name, shape in parts.items()
        }

    yield "npu_ring_attention_update", steps((6, 2, 8), (2, 4, 6, 8))
    packed = {"input_layout": "TND", "actual_seq_qlen": torch.tensor([0, 2, 5])}
    yield "npu_ring_attention_update", steps((5, 2, 64), (5, 2, 8)) | packed

    mask = torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)
    yield "npu_scaled_masked_softmax", {"x": r(2, 2, 32, 32), "mask": mask}
    given = {"y_grad": r(2, 2, 32, 32), "y": r(2, 2, 32, 32), "scale": 2, "fixed_triu_mask": False}
    yield "npu_scaled_masked_softmax_backward", given | {"mask": mask.clone()}

    for name in ("npu_grouped_matmul_add", "npu_grouped_matmul_add_"):
        factors = {"x": r(5, 4).half(), "weight": r(5, 6).half(), "group_list": torch.tensor([2, 5])}
        yield name, factors | {"input": r(2, 4, 6)}
    yield from calls_with_a_map()


def calls_with_a_map():
    r = torch.randn

    def routes():
        return {"routing_map": torch.tensor([[1, 0, 1], [0, 1, 1]]).bool()}

    def rows():
        return torch.tensor([0, 2, 1, 3]).int()

    yield (
        "npu_moe_token_permute_with_routing_map",
        {"tokens": r(2, 6), "probs": r(2, 3), "num_out_tokens": 4} | routes(),
    )
    given = {"permuted_token_out_grad": r(4, 6), "probs_grad": r(4), "sorted_indices": rows()}
    given |= {"experts_num": 3, "tokens_num": 2, "drop_and_pad": False}
    yield "npu_moe_token_permute_with_routing_map_grad", given | routes()

    def sorted_rows():
        return {"permuted_tokens": r(4, 6), "probs": r(2, 3), "restore_shape": [2, 6]} | routes()

    for name in ("npu_moe_token_unpermute_with_routing_map", "_npu_moe_token_unpermute_with_routing_map"):
        yield name, sorted_rows() | {"sorted_indices": rows()}
    given = {"unpermuted_tokens_grad": r(2, 6), "out_index": rows(), "permuted_token_id": rows()}
    yield "npu_moe_token_unpermute_with_routing_map_grad", given | sorted_rows() | {"drop_and_pad": False}


def merge(width):
    step = ones(2, 2, width), ones(2, 2, 8, dtype=f32), ones(2, 2, 8, dtype=f32)
    return ops.npu_ring_attention_update(*step, *step, actual_seq_qlen=numbers([0, 2]), input_layout="TND")


def by_map(choices):
    everywhere = ones(1, choices, dtype=torch.bool)
    return ops.npu_moe_token_permute_with_routing_map(ones(1, 2), everywhere, num_out_tokens=choices)


def softmax(keys=32, mask_rows=32):
    return ops.npu_scaled_masked_softmax(ones(1, 1, 32, keys), ones(1, 1, mask_rows, keys, dtype=torch.bool))


def add_gradients(operator):
    return operator(ones(1, 2, 2, dtype=f32), ones(2, 2), ones(2, 2), numbers([2]))


CASES = {
    "npu_ring_attention_update packed-heads": vary(merge, "width", 32, 64),
    "npu_moe_token_permute_with_routing_map choices": vary(by_map, "choices", 513, 512),
    "npu_scaled_masked_softmax sides": vary(softmax, "keys", 48, 64),
    "npu_scaled_masked_softmax scores": vary(softmax, "mask_rows", 1, 32),
    "npu_grouped_matmul_add changes-input": with_value(
        add_gradients, ops.npu_grouped_matmul_add, ops.npu_grouped_matmul_add_
    ),
}

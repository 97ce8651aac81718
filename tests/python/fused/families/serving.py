import torch

from fused.calls import numbers, ones, ops, with_value


def written_by_hand():
    update = {"indices": torch.tensor([[3], [-1], [0]]), "updates": torch.randn(3, 6)}
    yield "npu_scatter_nd_update_", {"input": torch.randn(4, 6)} | update
    yield "npu_scatter_nd_update", {"input": torch.randn(4, 6)} | update
    filters = {"top_k": torch.tensor([5, 0, 7]).int(), "top_p": torch.tensor([0.9, 0.8, 1])}
    yield "npu_top_k_top_p_sample", {"logits": torch.randn(3, 9), "post_sample": "multiNomial"} | filters
    for name in ("scatter_update", "scatter_update_"):
        spans = {"indices": torch.tensor([2, 0]), "updates": torch.randn(2, 2, 3), "axis": 1}
        yield name, {"input": torch.randn(2, 4, 3)} | spans
    state = {
        name: torch.tensor([5, 2, 7])
        for name in ("input_tokens", "input_positions", "seq_lens", "slot_mapping")
    }
    state |= {"sampled_token_ids": torch.tensor([[11], [12]]), "block_tables": torch.arange(12).view(3, 4)}
    yield "npu_advance_step_flashattn", state | {"num_seqs": 3, "num_queries": 2, "block_size": 4}


def advance(queries):
    tokens, *others = numbers([[1, 1]] * 4)
    sampled, table = numbers([[1]] * queries), numbers([[0], [1]])
    return ops.npu_advance_step_flashattn(tokens, sampled, *others, table, 2, queries, 4)


def write_span(dtype):
    return ops.scatter_update(ones(1, 2, dtype=dtype), numbers([0]), ones(1, 1, dtype=dtype), 1)


CASES = {
    "npu_advance_step_flashattn padding": with_value(advance, 2, 1),
    "scatter_update dtype": with_value(write_span, torch.int64, torch.int32),
}

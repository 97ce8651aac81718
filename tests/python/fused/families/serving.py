import torch


def written_by_hand():
    update = {"indices": torch.tensor([[3], [-1], [0]]), "updates": torch.randn(3, 6)}
    yield "npu_scatter_nd_update_", {"input": torch.randn(4, 6)} | update
    yield "npu_scatter_nd_update", {"input": torch.randn(4, 6)} | update
    filters = {"top_k": torch.tensor([5, 0, 7]).int(), "top_p": torch.tensor([0.9, 0.8, 1])}
    yield "npu_top_k_top_p_sample", {"logits": torch.randn(3, 9), "post_sample": "multiNomial"} | filters

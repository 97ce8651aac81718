import torch


def written_by_hand():
    update = {"indices": torch.tensor([[3], [-1], [0]]), "updates": torch.randn(3, 6)}
    yield "npu_scatter_nd_update_", {"input": torch.randn(4, 6)} | update

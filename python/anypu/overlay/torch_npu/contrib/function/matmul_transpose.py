import torch


def matmul_transpose(tensor1: torch.Tensor, tensor2: torch.Tensor) -> torch.Tensor:
    """The first times the transpose of the second."""
    return tensor1 @ tensor2.mT

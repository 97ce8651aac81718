import torch


class LabelSmoothingCrossEntropy(torch.nn.Module):
    """Unlike PyTorch's smoothing, this gives the true class no part of what it takes from it."""

    def __init__(self, num_classes: int = 1000, smooth_factor: float = 0.0) -> None:
        super().__init__()
        self.on_value, self.off_value = 1.0 - smooth_factor, smooth_factor / (num_classes - 1)

    def forward(self, pred: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        labels = torch.ops.npu.npu_one_hot(target.int(), -1, pred.size(1), self.on_value, self.off_value)
        return torch.ops.npu.npu_softmax_cross_entropy_with_logits(pred, labels).mean(0, dtype=torch.float32)

"""ShuffleNet's joining of two branches, whose channels it interleaves."""

from typing import Any

import torch
from torch import Tensor


def indexselect_full_implementation_forward(x1: Tensor, x2: Tensor, fp_index: Tensor) -> Tensor:
    return torch.cat([x1, x2], 1).index_select(1, fp_index)


def indexselect_half_implementation_forward(
    x1: Tensor, x2: Tensor, fp_index1: Tensor, fp_index2: Tensor
) -> tuple[Tensor, Tensor]:
    joined = torch.cat([x1, x2], 1)
    return joined.index_select(1, fp_index1), joined.index_select(1, fp_index2)


class IndexSelectFullImplementation(torch.autograd.Function):
    """The last two indices say where the channels of each input went."""

    @staticmethod
    def forward(
        ctx: Any, x1: Tensor, x2: Tensor, fp_index: Tensor, bp_index1: Tensor, bp_index2: Tensor
    ) -> Tensor:
        ctx.save_for_backward(bp_index1, bp_index2)
        return indexselect_full_implementation_forward(x1, x2, fp_index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad_output.index_select(1, places) for places in ctx.saved_tensors), None, None, None


class IndexSelectHalfImplementation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x1: Tensor,
        x2: Tensor,
        fp_index1: Tensor,
        fp_index2: Tensor,
        bp_index1: Tensor,
        bp_index2: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(bp_index1, bp_index2)
        return indexselect_half_implementation_forward(x1, x2, fp_index1, fp_index2)

    @staticmethod
    def backward(ctx: Any, grad_output1: Tensor, grad_output2: Tensor) -> tuple[Tensor | None, ...]:
        return *IndexSelectFullImplementation.backward(ctx, torch.cat([grad_output1, grad_output2], 1)), None


class ChannelShuffle(torch.nn.Module):
    """With `split_shuffle` it returns the first `in_channels // groups` channels, and the rest."""

    def __init__(self, in_channels: int, groups: int = 2, split_shuffle: bool = True) -> None:
        super().__init__()
        self.split_shuffle, self.group_len = split_shuffle, in_channels // groups
        self.checked = False
        self._order = torch.arange(in_channels, dtype=torch.int32).view(groups, self.group_len).T.flatten()

    def check_self(self, x: Tensor) -> None:
        """Moves the indices to the tensor's device."""
        self._order, self.checked = self._order.to(x.device), True

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        self.check_self(x1)
        if not self.split_shuffle:
            return indexselect_full_implementation_forward(x1, x2, self._order)
        return indexselect_half_implementation_forward(x1, x2, *self._order.tensor_split([self.group_len]))

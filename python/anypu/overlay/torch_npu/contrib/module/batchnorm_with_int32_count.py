"""PyTorch's batch norms, except that they count their batches in int32."""

from typing import Any

from torch import nn


class _CountsInInt32(nn.modules.batchnorm._BatchNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked = self.num_batches_tracked.int()


class FastBatchNorm1d(_CountsInInt32, nn.BatchNorm1d):
    pass


class FastBatchNorm2d(_CountsInInt32, nn.BatchNorm2d):
    pass


class FastBatchNorm3d(_CountsInInt32, nn.BatchNorm3d):
    pass


class FastSyncBatchNorm(_CountsInInt32, nn.SyncBatchNorm):
    pass

"""The fused optimizers whose rules, arguments and state are PyTorch's."""

import inspect
from typing import ClassVar

import torch

from ._base import NpuFusedOptimizerBase


class _AsPyTorch(NpuFusedOptimizerBase):
    _rule: ClassVar[type[torch.optim.Optimizer]]

    def _update(self) -> None:
        # Without the wrappers, which would run the step hooks a second time.
        inspect.unwrap(self._rule.step)(self)


class NpuFusedSGD(_AsPyTorch, torch.optim.SGD):
    _rule = torch.optim.SGD
    __init__ = torch.optim.SGD.__init__


class NpuFusedAdam(_AsPyTorch, torch.optim.Adam):
    _rule = torch.optim.Adam
    __init__ = torch.optim.Adam.__init__


class NpuFusedAdamW(_AsPyTorch, torch.optim.AdamW):
    _rule = torch.optim.AdamW
    __init__ = torch.optim.AdamW.__init__


class NpuFusedAdadelta(_AsPyTorch, torch.optim.Adadelta):
    _rule = torch.optim.Adadelta
    __init__ = torch.optim.Adadelta.__init__


class NpuFusedRMSprop(_AsPyTorch, torch.optim.RMSprop):
    _rule = torch.optim.RMSprop
    __init__ = torch.optim.RMSprop.__init__

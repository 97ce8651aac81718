"""Every change to PyTorch that no extension point allows. They apply only once the device is switched on."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from ._hooks import when_imported


class Patch(NamedTuple):
    module: str
    reason: str
    apply: Callable[[ModuleType], None]


def _allow_on_lazy_parameters(parameter: ModuleType) -> None:
    import torch

    parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]


PATCHES = [
    Patch(
        "torch.nn.parameter",
        "Lazy parameters refuse every method that is not on a fixed list, which names cuda() but not npu().",
        _allow_on_lazy_parameters,
    ),
]


def apply_patches() -> None:
    for patch in PATCHES:
        when_imported(patch.module, patch.apply)

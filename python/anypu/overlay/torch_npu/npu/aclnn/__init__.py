"""The switch of the card's operator library: `allow_hf32`, which is also `torch.npu.conv`'s."""

import sys
from types import ModuleType

from .._flags import _hf32_flag, conv
from .backends import version

__all__ = ["flags", "set_flags", "version"]

flags = conv.flags
_use_static_aclnn_kernel = False


def set_flags(_allow_hf32: bool | None = None) -> tuple[bool]:
    """Returns the arguments that undo it."""
    before = conv.allow_hf32
    if _allow_hf32 is not None:
        conv.allow_hf32 = _allow_hf32
    return (before,)


class _WithSwitch(ModuleType):
    allow_hf32 = _hf32_flag("conv")


sys.modules[__name__].__class__ = _WithSwitch

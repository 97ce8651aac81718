"""The vendor's helpers for combining, saving and counting."""

import importlib
from types import ModuleType

from .. import version
from .affinity import reset_thread_affinity, set_thread_affinity
from .combine_tensors import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors
from .flops_count import _FlopsCounter as FlopsCounter
from .serialization import save_async

__all__ = [
    "FlopsCounter",
    "get_cann_version",
    "get_part_combined_tensor",
    "is_combined_tensor_valid",
    "npu_combine_tensors",
    "register_asd_hook",
    "reset_thread_affinity",
    "save_async",
    "set_asd_loss_scale",
    "set_thread_affinity",
]


def __getattr__(name: str) -> ModuleType:
    # The vendor's package has imported these, so programs need not.
    if name in ("collect_env", "cpp_extension", "exposed_api", "syncbatchnorm"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_cann_version(module: str = "CANN") -> str:
    """The toolkit version whose interface anypu follows. It is the same for every module."""
    return version.cann


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Does nothing, as with the vendor's current detector. Only its first version read this."""


def register_asd_hook(x: object, weight: object) -> None:
    """Does nothing, as with the vendor's current detector. Only its first version needed this."""

from .. import version
from .combine_tensors import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors
from .serialization import save_async

__all__ = [
    "get_cann_version",
    "get_part_combined_tensor",
    "is_combined_tensor_valid",
    "npu_combine_tensors",
    "register_asd_hook",
    "save_async",
    "set_asd_loss_scale",
]


def get_cann_version(module: str = "CANN") -> str:
    """The toolkit version whose interface anypu follows. It is the same for every module."""
    return version.cann


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Does nothing, as with the vendor's current detector. Only its first version read this."""


def register_asd_hook(x: object, weight: object) -> None:
    """Does nothing, as with the vendor's current detector. Only its first version needed this."""

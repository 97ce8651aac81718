from .. import version
from .combine_tensors import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors
from .serialization import save_async

__all__ = [
    "get_cann_version",
    "get_part_combined_tensor",
    "is_combined_tensor_valid",
    "npu_combine_tensors",
    "save_async",
]


def get_cann_version(module: str = "CANN") -> str:
    """The toolkit version whose interface anypu follows. It is the same for every module."""
    return version.cann

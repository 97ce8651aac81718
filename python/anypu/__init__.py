"""Write PyTorch code once for any accelerator."""

from . import _native as _native
from ._build_info import VERSION as __version__

__all__ = ["__version__"]

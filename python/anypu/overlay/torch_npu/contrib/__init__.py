"""The vendor's functions and modules for particular models, over its operators."""

from . import function, module
from .function import *  # noqa: F403
from .module import *  # noqa: F403

__all__ = ["function", "module"]
__all__ += function.__all__
__all__ += module.__all__

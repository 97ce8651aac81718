from . import function, module

__all__ = ["function", "module"]

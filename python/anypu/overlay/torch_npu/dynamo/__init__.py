"""Where the vendor's wheel keeps `torchair`. Importing this does not load it."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "torchair":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

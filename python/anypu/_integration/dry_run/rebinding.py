"""Replaces a function under every name that modules have given it, as by `from torch import save`."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

# Imports write their caches through these.
_NATIVE = ("posix", "_io")


def rebind(replacements: Mapping[Any, Any]) -> None:
    by_identity = {id(original): new for original, new in replacements.items()}
    for name, module in sys.modules.copy().items():
        if name not in _NATIVE and issubclass(type(module), ModuleType):
            # Unlike vars, this wakes no lazy module.
            names = object.__getattribute__(module, "__dict__")
            names.update(
                {key: by_identity[id(old)] for key, old in names.copy().items() if id(old) in by_identity}
            )

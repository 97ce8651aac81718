"""Offers the substitutes that src/runtime/report/substitutes.cpp lists, and counts their calls."""

import functools
import importlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, ParamSpec, TypeVar

from anypu._native import C
from torch_npu.utils._error_code import unsupported

from .hooks import when_imported

_FOLDER = str(Path(__file__).parents[1] / "_substitutes")
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _PackageFinder(importlib.abc.MetaPathFinder):
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # An editable install's finder may have been added behind this one.
        if name not in self._names or self._is_found_later(name):
            return None
        return PathFinder.find_spec(name, [_FOLDER])

    def _is_found_later(self, name: str) -> bool:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return any(finder.find_spec(name, None) for finder in later if hasattr(finder, "find_spec"))


def _supply(name: str, consumer: ModuleType) -> None:
    importlib.import_module(f"anypu._substitutes.{name}").supply(consumer)


def offer() -> None:
    rows = C.npu.substitutes()
    # Last, so that an installed package of the same name wins.
    sys.meta_path.append(_PackageFinder({name for name, is_package, _, _ in rows if is_package}))
    for name, _, supplied_to, _ in rows:
        if supplied_to:
            when_imported(supplied_to, functools.partial(_supply, name))


def counted(name: str) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Has the report list the function's calls, under a name such as "acl::rt.memcpy".

    An operator in a substitute's namespace is listed without this.
    """

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            C.npu.count_substitute(name)
            return function(*args, **kwargs)

        return call

    return decorate


def absent(name: str, why: str) -> Callable[..., NoReturn]:
    """A function that programs import, and that raises when they call it."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise unsupported(name, why)

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse

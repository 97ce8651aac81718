"""Defers work on PyTorch's heavy modules until the program imports them."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_Callback = Callable[[ModuleType], object]
_waiting: dict[str, list[_Callback]] = {}


class _NotifyingLoader(importlib.abc.Loader):
    def __init__(self, inner: importlib.abc.Loader, callbacks: list[_Callback]) -> None:
        self._inner = inner
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._inner
        self._inner.exec_module(module)
        _waiting.pop(module.__name__, None)
        for callback in self._callbacks:
            callback(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Taken out for the search, which comes back through this finder.
        callbacks = _waiting.pop(name, None)
        if callbacks is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = callbacks
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, callbacks)
        return spec


_finder = _Finder()


def when_imported(name: str, callback: _Callback) -> None:
    """Calls back with the module: now if it is loaded, else right after its first import."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)

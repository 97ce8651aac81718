"""What the substitutes for `npugraph_ex` and `torchair` share: checked options, and running a graph."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from anypu._native import C

from .npugraphs import compile_for_replay


class Choice(NamedTuple):
    """An option with few values. Any other option is given as its default, and a group as a dict."""

    default: Any
    others: tuple[Any, ...]


class Option:
    def __init__(self, name: str, declared: Any) -> None:
        if isinstance(declared, bool):
            declared = Choice(declared, (not declared,))
        self._name = name
        self._allowed = (declared.default, *declared.others) if isinstance(declared, Choice) else None
        self.value = self.default = declared.default if isinstance(declared, Choice) else declared

    def __bool__(self) -> bool:
        return bool(self.value)

    def assign(self, value: Any) -> None:
        if self._allowed is not None and value not in self._allowed:
            raise ValueError(f"{self._name} must be one of {list(self._allowed)}, not {value!r}")
        self.value = value


class Options:
    """Stores the vendor's options. As there, one is set by assignment and read through its `value`."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        for name, each in declared.items():
            vars(self)[name] = Options(each) if isinstance(each, dict) else Option(name, each)

    def __setattr__(self, name: str, value: Any) -> None:
        option = vars(self).get(name)
        if not isinstance(option, Option):
            raise ValueError(f"{type(self).__name__} has no option {name}. It has {sorted(vars(self))}")
        option.assign(value)


def compile_graph(
    package: str, module: torch.fx.GraphModule, inputs: list[Any], *, captures: bool
) -> Callable[..., Any]:
    """No pass of the vendor's runs, so the result is that of the traced operators."""
    C.npu.count_substitute(f"{package}::compile")
    return compile_for_replay(module, inputs) if captures else module.forward


def check_replacement(search_fn: Any, replace_fn: Any, extra_check: Any) -> None:
    if not (callable(search_fn) and callable(replace_fn) and (extra_check is None or callable(extra_check))):
        raise TypeError("register_replacement takes functions as search_fn, replace_fn and extra_check")

"""anypu's substitute for `torchair`. It runs the traced graph, and rewrites nothing."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from anypu._integration.graph_compilers import check_replacement
from anypu._integration.substitutes import counted

from . import ge
from .configs.compiler_config import CompilerConfig
from .npu_fx_compiler import get_npu_backend

__all__ = ["CompilerConfig", "ge", "get_npu_backend", "register_fx_node_ge_converter", "register_replacement"]

_Converter = TypeVar("_Converter")


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[_Converter], _Converter]:
    """The traced graph runs as it is, so no converter is ever called."""
    if aten_op is not None and not callable(aten_op):
        raise TypeError(f"aten_op must be an operator, but is {aten_op!r}")
    return lambda converter: converter


@counted("torchair::register_replacement")
def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Iterable[Any],
    trace_fn: Callable[..., Any] | None = None,
    extra_check: Callable[[Any], bool] | None = None,
    search_fn_pattern: Any = None,
    scalar_workaround: dict[str, float] | None = None,
    skip_duplicates: bool = False,
) -> None:
    """A replacement computes what its pattern does, so leaving the pattern in place changes no result."""
    check_replacement(search_fn, replace_fn, extra_check)

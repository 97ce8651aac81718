"""anypu's substitute for `torchair`. It runs the traced graph, and rewrites nothing."""

from collections.abc import Callable, Iterable
from typing import Any

from anypu._integration.graph_compilers import check_replacement
from anypu._integration.substitutes import counted

from .configs.compiler_config import CompilerConfig
from .npu_fx_compiler import get_npu_backend

__all__ = ["CompilerConfig", "get_npu_backend", "register_replacement"]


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

"""The vendor's entrances to `npugraph_ex`, for which anypu has a substitute that rewrites nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import npugraph_ex
from anypu._integration.graph_compilers import compile_graph
from npugraph_ex.configs.compiler_config import _process_kwargs_options

from . import inference, scope

__all__ = ["compile_fx", "inference", "register_replacement", "scope"]

register_replacement = npugraph_ex.register_replacement


def compile_fx(
    gm: torch.fx.GraphModule,
    example_inputs: list[Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """For a back end of your own. It checks the options, and the result runs the graph's operators."""
    _process_kwargs_options(npugraph_ex.CompilerConfig(), {"options": options or {}})
    return compile_graph("npugraph_ex", gm, example_inputs or [], captures=False)

"""The back end for torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

from anypu._integration.graph_compilers import compile_graph

from .configs.compiler_config import CompilerConfig

__all__ = ["get_npu_backend"]


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: dict[Any, Any] | None = None
) -> Callable[..., Any]:
    config = CompilerConfig() if compiler_config is None else compiler_config
    if not isinstance(config, CompilerConfig):
        raise TypeError(f"compiler_config must be a torchair.CompilerConfig, not {type(config).__name__}")

    def torchair(gm: torch.fx.GraphModule, example_inputs: list[Any], **_: object) -> Callable[..., Any]:
        return compile_graph("torchair", gm, example_inputs, captures=False)

    return torchair

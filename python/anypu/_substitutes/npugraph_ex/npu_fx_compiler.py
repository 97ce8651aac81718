"""The back end for torch.compile. vllm-ascend wraps the private names, to cache the generated code."""

from collections.abc import Callable
from typing import Any

import torch

from anypu._integration.graph_compilers import compile_graph
from anypu._integration.substitutes import absent

from .configs.compiler_config import CompilerConfig, _process_kwargs_options

__all__ = ["get_npu_backend"]


class _CompiledFxArtifacts:
    py_code: str | None = None


class _CompiledFxGraph:
    load_artifacts = staticmethod(
        absent("npugraph_ex's load_artifacts", "the cached code was generated for a card. Delete that cache.")
    )

    def __init__(self, runner: Callable[..., Any]) -> None:
        self.runner = runner

    def __call__(self, *args: Any) -> Any:
        return self.runner(*args)

    def get_code(self) -> None:
        """No code is generated, so there is none to cache."""


class _NpuFxCompiler:
    def __init__(self, compiler_config: CompilerConfig) -> None:
        self.config = compiler_config

    def _get_compiled_gm(self, gm: torch.fx.GraphModule, example_inputs: list[Any]) -> _CompiledFxGraph:
        captures = not self.config.force_eager
        return _CompiledFxGraph(compile_graph("npugraph_ex", gm, example_inputs, captures=captures))


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: dict[Any, Any] | None = None
) -> Callable[..., Any]:
    config = CompilerConfig() if compiler_config is None else compiler_config
    if not isinstance(config, CompilerConfig):
        raise TypeError(f"compiler_config must be a npugraph_ex.CompilerConfig, not {type(config).__name__}")

    def npugraph_ex(gm: torch.fx.GraphModule, example_inputs: list[Any], **kwargs: Any) -> Callable[..., Any]:
        _process_kwargs_options(config, kwargs)
        return _NpuFxCompiler(config)._get_compiled_gm(gm, example_inputs).runner

    return npugraph_ex

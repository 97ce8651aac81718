"""The vendor's options. Only `force_eager` has an effect here."""

from collections.abc import Mapping
from typing import Any

from anypu._integration.graph_compilers import Choice, Option, Options

__all__ = ["CompilerConfig"]

_OPTIONS = {
    "mode": Choice("npugraph_ex", ()),
    "force_eager": False,
    "force_recapture": False,
    "use_graph_pool": None,
    "reuse_graph_pool_in_same_fx": True,
    "capture_limit": 64,
    "capture_error_mode": Choice("global", ("thread_local", "relaxed")),
    "clone_input": True,
    "clone_output": False,
    "frozen_parameter": False,
    "deadlock_check": False,
    "remove_noop_ops": True,
    "remove_cat_ops": True,
    "inplace_pass": True,
    "input_inplace_pass": True,
    "pattern_fusion_pass": True,
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
    "static_kernel_compile": False,
    "disable_static_kernel_compile_cache": False,
    "_vllm_aclnn_static_kernel_sym_index": 0,
    "_vllm_aclnn_static_kernel_sym_range": None,
    "super_kernel_optimize": False,
    "super_kernel_optimize_options": None,
    "super_kernel_debug_options": None,
    "dump_tensor_data": False,
    "data_dump_stage": Choice("optimized", ("original",)),
    "data_dump_dir": "./",
}


class CompilerConfig(Options):
    force_eager: Option

    def __init__(self) -> None:
        super().__init__(_OPTIONS)


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    for name, value in (kwargs.get("options") or {}).items():
        setattr(config, name, value)

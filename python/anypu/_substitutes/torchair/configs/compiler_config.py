"""The vendor's options. They steer its compiler, so here they are checked and stored."""

from anypu._integration.graph_compilers import Choice, Options

__all__ = ["CompilerConfig"]

_DEBUG = {
    "run_eagerly": False,
    "deadlock_check": False,
    "graph_dump": {"type": Choice(None, ("txt", "pbtxt", "py")), "path": None},
    "data_dump": {"type": Choice(None, ("npy",)), "path": None, "filter": None},
    "fx_summary": {"type": Choice(None, ("csv",)), "path": None, "skip_compile": True},
    "aclgraph": {
        "disable_reinplace_inplaceable_ops_pass": False,
        "disable_reinplace_input_mutated_ops_pass": False,
        "disable_mempool_reuse_in_same_fx": False,
        "enable_output_clone": False,
        "static_capture_size_limit": 64,
        "clone_input": True,
        "remove_cat_ops": True,
    },
}
_EXPERIMENTAL = {
    "cc_parallel_enable": False,
    "keep_inference_input_mutations": True,
    "memory_efficiency": False,
    "frozen_parameter": False,
    "static_model_ops_lower_limit": None,
    "jit_compile": Choice("auto", ()),
    "npu_fx_pass": False,
    "aot_config_enable_joint_graph": False,
    "aot_config_output_loss_index": 0,
    "topology_sorting_strategy": Choice("DFS", ("BFS", "RDFS", "StableRDFS")),
    "enable_ref_data": False,
    "enable_view_optimize": True,
    "remove_noop_ops": True,
    "tiling_schedule_optimize": False,
    "pattern_fusion_pass": True,
    "aclgraph": {
        "_aclnn_static_shape_kernel": False,
        "_aclnn_static_shape_kernel_build_dir": None,
        "_aclnn_static_shape_kernel_sym_value_range": None,
        "_aclnn_static_shape_kernel_sym_index": 0,
        "_super_kernel_optimize": False,
        "_super_kernel_optimize_options": None,
        "_super_kernel_debug_options": None,
    },
}
_OPTIONS = {
    "mode": Choice("max-autotune", ("reduce-overhead", "npugraph_ex")),
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
    "debug": _DEBUG,
    "experimental_config": _EXPERIMENTAL,
    "aclgraph_config": {"use_custom_pool": None},
    "aoe_config": {"aoe_mode": Choice(None, ("2",)), "work_path": "./", "aoe_config_file": None},
    "fusion_config": {"fusion_switch_file": None},
    "inference_config": {"dynamic_gears_merge_policy": Choice("zip", ("product",))},
    "dump_config": {
        "enable_dump": False,
        "dump_path": "./",
        "dump_mode": Choice("all", ("input", "output")),
        "quant_dumpable": False,
        "dump_step": "",
        "dump_layer": "",
        "dump_data": Choice("tensor", ("stats",)),
        "dump_config_path": None,
        "data_dump_stage": Choice("optimized", ("original",)),
    },
    "ge_config": {
        "enable_single_stream": False,
        "oo_level": Choice("O3", ("O1",)),
        "oo_constant_folding": Choice(None, (True, False)),
        "oo_dead_code_elimination": Choice(None, (True, False)),
        "export_compile_stat": Choice("2", ("0", "1")),
        "aicore_num": None,
        "optimization_switch": None,
    },
}


class CompilerConfig(Options):
    def __init__(self) -> None:
        super().__init__(_OPTIONS)

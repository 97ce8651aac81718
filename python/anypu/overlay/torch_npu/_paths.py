"""The vendor's other paths to names that its packages export, and modules that programs only import."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_CARD_TOOLS = "init_dump set_dump finalize_dump"
_NAMES_OF_THE_PACKAGE = {
    "npu.autocast_utils": "get_amp_supported_dtype get_autocast_dtype is_autocast_enabled set_autocast_dtype "
    "set_autocast_enabled",
    "npu.deterministic": "disable_deterministic_with_backward enable_deterministic_with_backward",
    "npu.graphs": "super_kernel_scope_begin super_kernel_scope_end",
    "npu.memory": "change_current_allocator empty_virt_addr_cache",
    "npu.npu_config": f"{_CARD_TOOLS} get_device_limit get_mm_bmm_format_nd get_stream_limit "
    "is_jit_compile_false reset_stream_limit set_aoe set_compile_mode set_device_limit set_mm_bmm_format_nd "
    "set_option set_stream_limit",
    "npu.streams": "ExternalEvent",
    "npu.utils": f"{_CARD_TOOLS} StreamContext check_uce_in_memory clear_npu_overflow_flag "
    "current_device current_stream default_stream device device_of get_npu_overflow_flag get_soc_version "
    "get_sync_debug_mode ipc_collect is_bf16_supported obfuscation_calculate obfuscation_finalize "
    "obfuscation_initialize set_device set_op_timeout_ms set_stream set_sync_debug_mode stream stress_detect "
    "synchronize current_blas_handle",
    "optim.npu_fused_adadelta": "NpuFusedAdadelta",
    "optim.npu_fused_adam": "NpuFusedAdam",
    "optim.npu_fused_adamp": "NpuFusedAdamP",
    "optim.npu_fused_adamw": "NpuFusedAdamW",
    "optim.npu_fused_bert_adam": "NpuFusedBertAdam",
    "optim.npu_fused_lamb": "NpuFusedLamb",
    "optim.npu_fused_optim_base": "NpuFusedOptimizerBase",
    "optim.npu_fused_rmsprop": "NpuFusedRMSprop",
    "optim.npu_fused_rmsprop_tf": "NpuFusedRMSpropTF",
    "optim.npu_fused_sgd": "NpuFusedSGD",
    "profiler.experimental_config": "AiCMetrics ExportType HostSystem ProfilerLevel _ExperimentalConfig "
    "supported_ai_core_metrics supported_export_type supported_profiler_level",
    "profiler.profiler": "supported_activities",
    "profiler.profiler_interface": "supported_activities",
    "utils.asd_detector": "register_asd_hook set_asd_loss_scale",
    # Importing the vendor's binds its operators to torch_npu and gives them Meta kernels. These have both.
    "utils.custom_ops": "",
    "op_plugin.meta": "",
    "op_plugin.meta._meta_registrations": "",
}


def add_modules() -> None:
    for path, names in _NAMES_OF_THE_PACKAGE.items():
        name = f"torch_npu.{path}"
        parent, _, last = name.rpartition(".")
        package = sys.modules[parent]
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(__spec__=ModuleSpec(name, None), __path__=[], __all__=[])
            setattr(package, last, sys.modules[name])
        members = vars(sys.modules[name])
        members.update({each: getattr(package, each) for each in names.split()})
        if "__all__" in members:
            members["__all__"] = [*members["__all__"], *names.split()]
    # With the vendor this is a class and also its module. The class serves for both.
    mstx = sys.modules["torch_npu.npu.mstx"] = sys.modules["torch_npu.npu"].mstx
    mstx.mstx = mstx

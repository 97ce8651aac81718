"""TORCH_NPU_LOGS and TORCH_NPU_DISABLED_WARNING."""

import logging
import os
import warnings

import torch

_NAMES = [
    "memory",
    "dispatch",
    "dispatch_time",
    "silent",
    "recovery",
    "op_plugin",
    "shmem",
    "env",
    "acl",
    "aclgraph",
]
_LOGGERS = {"dispatch_time": "dispatch.time", "silent": "silent_check", "shmem": "symmetric_memory"}
_OWN_VARIABLES = ("ANYPU_", "ASCEND_", "HCCL_", "NPU_", "PYTORCH_NPU_", "TASK_QUEUE_", "TORCH_NPU_")


def configure() -> None:
    if os.environ.get("TORCH_NPU_DISABLED_WARNING", "").strip() == "1":
        warnings.filterwarnings("ignore", module=r"torch_npu(\.|$)")
        # Warnings from C++ name their file, and those from Python that point at the caller name the device.
        warnings.filterwarnings("ignore", message=r"(?s).*(src/npu/|\bnpu\b|torch_npu|aclnn|mstx)")
    if wanted := os.environ.get("TORCH_NPU_LOGS", "").strip():
        _start_logs(wanted)


def _start_logs(wanted: str) -> None:
    for name in _NAMES:
        torch._logging._internal.register_log(name, f"torch_npu.{_LOGGERS.get(name, name)}")
    # PyTorch's parser reads only its own variable.
    outer, os.environ["TORCH_LOGS"] = os.environ.get("TORCH_LOGS"), wanted
    try:
        torch._logging._init_logs()
    finally:
        del os.environ["TORCH_LOGS"]
        if outer is not None:
            os.environ["TORCH_LOGS"] = outer
    for name, value in sorted(os.environ.items()):
        if name.startswith(_OWN_VARIABLES):
            logging.getLogger("torch_npu.env").info("%s=%s", name, value)

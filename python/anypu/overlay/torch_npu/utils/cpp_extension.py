"""Extensions that link against this package. Only those for the host build."""

from pathlib import Path
from typing import Any

from torch.utils.cpp_extension import CppExtension

__all__ = ["NpuExtension"]

PYTORCH_NPU_INSTALL_PATH = str(Path(__file__).resolve().parents[1])


def NpuExtension(name: str, sources: list[str], *args: Any, **kwargs: Any) -> Any:
    extension = CppExtension(name, sources, *args, **kwargs)
    extension.library_dirs.append(f"{PYTORCH_NPU_INSTALL_PATH}/lib")
    extension.libraries.append("torch_npu")
    return extension

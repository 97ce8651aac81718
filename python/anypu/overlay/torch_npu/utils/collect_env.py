"""PyTorch's environment report, with the device's lines in place of CUDA's."""

import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import collect_env

import anypu

from .. import version
from ._error_code import ErrCode, pta_error


class SystemEnv(NamedTuple):
    torch_version: str
    torch_npu_version: str
    is_debug_build: str
    gcc_version: str | None
    clang_version: str | None
    cmake_version: str | None
    os: str | None
    libc_version: str
    python_version: str
    python_platform: str
    pip_version: str
    pip_packages: str | None
    conda_packages: str | None
    caching_allocator_config: str
    is_xnnpack_available: str
    cpu_info: str | None
    cann_version: str


_LABELS = {
    "torch_version": "PyTorch version",
    "torch_npu_version": "Torch-npu version",
    "is_debug_build": "Is debug build",
    "os": "OS",
    "gcc_version": "GCC version",
    "clang_version": "Clang version",
    "cmake_version": "CMake version",
    "libc_version": "Libc version",
    "python_version": "Python version",
    "python_platform": "Python platform",
    "caching_allocator_config": "Caching allocator config",
    "is_xnnpack_available": "Is XNNPACK available",
}


def get_torch_npu_install_path() -> str:
    """The folder that holds the package."""
    return str(Path(__file__).parents[2])


def get_torch_npu_version() -> str:
    return version.__version__


def get_cann_version() -> str:
    """The toolkit version whose interface anypu follows."""
    return version.cann


def _check_exists(path: str) -> None:
    if not os.path.exists(path):
        raise RuntimeError(f"The path does not exist: {path}" + pta_error(ErrCode.NOT_FOUND))


def check_path_owner_consistent(path: str) -> None:
    """As with the vendor now, it checks only that the path exists."""
    message = "check_path_owner_consistent is deprecated; use check_directory_path_readable."
    warnings.warn(message, FutureWarning, stacklevel=2)
    _check_exists(path)


def check_directory_path_readable(path: str) -> None:
    _check_exists(path)
    if os.path.islink(path):
        raise RuntimeError(
            f"Invalid path is a soft chain (a symbolic link): {path}" + pta_error(ErrCode.UNAVAIL)
        )
    if not os.access(path, os.R_OK):
        raise RuntimeError(f"The path cannot be read: {path}" + pta_error(ErrCode.PERMISSION))


def get_env_info() -> SystemEnv:
    run = collect_env.run
    pip, packages = collect_env.get_pip_packages(run)
    return SystemEnv(
        torch_version=torch.__version__,
        torch_npu_version=get_torch_npu_version(),
        is_debug_build=str(torch.version.debug),
        gcc_version=collect_env.get_gcc_version(run),
        clang_version=collect_env.get_clang_version(run),
        cmake_version=collect_env.get_cmake_version(run),
        os=collect_env.get_os(run),
        libc_version=collect_env.get_libc_version(),
        python_version=" ".join(sys.version.split()),
        python_platform=collect_env.get_python_platform(),
        pip_version=pip,
        pip_packages=packages,
        conda_packages=collect_env.get_conda_packages(run),
        caching_allocator_config=os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""),
        is_xnnpack_available=getattr(collect_env, "is_xnnpack_available", lambda: "not known")(),
        cpu_info=collect_env.get_cpu_info(run),
        cann_version=get_cann_version(),
    )


def pretty_str(envinfo: SystemEnv) -> str:
    told = {
        name: "Could not collect" if value is None else value for name, value in envinfo._asdict().items()
    }
    lists = {envinfo.pip_version: told["pip_packages"], "conda": told["conda_packages"]}
    return "\n".join(
        [
            *(f"{label}: {told[name]}" for name, label in _LABELS.items()),
            f"\nCPU:\n{told['cpu_info']}\n\nVersions of relevant libraries:",
            *(f"[{tool}] {line}" for tool, text in lists.items() for line in text.splitlines()),
            f"\nCANN:\n{told['cann_version']}",
        ]
    )


def get_pretty_env_info() -> str:
    module = torch.get_device_module("npu")
    info = get_env_info()._replace(
        torch_npu_version=f"{version.__version__} (anypu {anypu.__version__})",
        cann_version=f"version={version.cann} (the interface that anypu follows; no toolkit is installed)",
    )
    devices = (f"npu:{index}: {module.get_device_name(index)}" for index in range(module.device_count()))
    return "\n".join([pretty_str(info), *devices])


def main() -> None:
    print(get_pretty_env_info())


if __name__ == "__main__":
    main()

"""Where a card would compile or choose kernels for fixed shapes. Here they are a hint."""

import os

from ..utils._error_code import ErrCode, pta_error
from . import aclnn
from ._device import init


def make_folder_if_asked() -> None:
    """Called once for each compiled or captured function."""
    if aclnn._use_static_aclnn_kernel:
        from .._inductor.npu_static_kernel import safe_resolve_output_dir

        safe_resolve_output_dir(None)


def reselect() -> None:
    """A card waits only until its host has issued the launches, which orders nothing on the device."""
    init()


def reselect_with_path(path: str) -> None:
    if not isinstance(path, str):
        raise RuntimeError(f"path must be a string, not {type(path).__name__}" + pta_error(ErrCode.PARAM))
    if "\0" in path:
        raise RuntimeError("path must not contain null byte" + pta_error(ErrCode.PARAM))
    if not os.path.exists(path):
        raise RuntimeError(f"failed to resolve path: {path}" + pta_error(ErrCode.NOT_FOUND))
    if not os.path.isdir(path):
        raise RuntimeError(f"path must be a directory: {path}" + pta_error(ErrCode.PARAM))
    reselect()

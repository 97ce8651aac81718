"""The names that programs take from the vendor's extension module."""

from anypu._native import C

from ..npu import _flags, _properties, _runtime, _static_kernels, memory, streams
from . import _cd as _cd
from . import _distributed_c10d as _distributed_c10d

_NPUTaskGroupHandle = C.npu.TaskGroup
_weak_ref_tensor = C.npu.weak_alias_of
_npu_getOption, _npu_setOption = _flags.get_option, _flags.set_option
_npu_get_soc_version = _properties.get_soc_version
_npu_hostEmptyCache = memory.host_empty_cache
_npurt = _runtime
_aclnn_reselect_static_kernel = _static_kernels.reselect
_aclnn_reselect_static_kernel_with_path = _static_kernels.reselect_with_path


def _npu_getCurrentRawStream(device_index: int) -> int:
    return streams.current_stream(device_index).npu_stream


_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream

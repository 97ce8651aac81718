"""anypu's stand-in for Huawei's `torch_npu`. Importing it switches the `npu` device on."""


def _autoload() -> None:
    """PyTorch's entry point. Importing this module is all that it takes.

    It stands above the imports because `import torch` calls it, even from the imports below.
    """


import importlib as _importlib  # noqa: E402
from typing import Any as _Any  # noqa: E402

import torch as _torch  # noqa: E402

from anypu._native import C as _native  # noqa: E402

_native.npu.enable({})

from anypu._integration import startup as _startup  # noqa: E402

from . import _C, _operators, _paths, atb, distributed, npu, op_plugin, optim, profiler, utils, version  # noqa: E402
from ._dtypes import *  # noqa: E402, F403
from ._numerics import HiFloat8Tensor, matmul_checksum  # noqa: E402
from ._numerics import monitor_if_asked as _monitor_if_asked  # noqa: E402
from ._operators import npu_fusion_attention  # noqa: E402, F401
from .npu._format import (  # noqa: E402
    Format,
    empty_with_format,
    get_npu_format,
    get_storage_size,
    npu_format_cast,
    npu_format_cast_,
)
from .npu.memory import erase_stream  # noqa: E402
from .utils.combine_tensors import npu_change_data_ptr  # noqa: E402

__version__ = version.__version__
__all__ = [
    "_C",
    "Format",
    "HiFloat8Tensor",
    "atb",
    "contrib",  # noqa: F405
    "distributed",
    "empty_with_format",
    "erase_stream",
    "get_npu_format",
    "get_storage_size",
    "matmul_checksum",
    "npu",
    "npu_change_data_ptr",
    "npu_format_cast",
    "npu_format_cast_",
    "op_plugin",
    "optim",
    "profiler",
    "utils",
    "version",
]
__all__ += [name for name in _operators.names() if name not in __all__]

# The vendor has PyTorch refuse to move storages of these.
unsupported_dtype = [_torch.quint8, _torch.quint4x2, _torch.quint2x4, _torch.qint32, _torch.qint8]
ParallelStore = distributed.ParallelStore
_LAZY_MODULES = ("_afd", "asd", "contrib", "dynamo")


def __getattr__(name: str) -> _Any:
    return _importlib.import_module(f"{__name__}.{name}") if name in _LAZY_MODULES else _operators.find(name)


def __dir__() -> list[str]:
    in_atb = (name for name in _operators.names("atb") if not _operators.is_in_atb_module(name))
    return sorted({*globals(), *_LAZY_MODULES, *_operators.names(), *in_atb})


_paths.add_modules()
_startup.register(npu)
distributed._register()
_monitor_if_asked()
_startup.transfer_if_asked()

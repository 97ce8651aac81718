"""`hccl`, `lccl`, and the vendor's additions to torch.distributed."""

from typing import Any

import torch.distributed as dist

from anypu import _backends
from anypu._native import C

from .distributed_c10d import (
    _make_hccl_premul_sum,
    all_gather_into_tensor_uneven,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
    reinit_process_group,
)
from .parallel_store import ParallelStore, _rendezvous
from .rpc import backend_registry as _rpc_backend  # noqa: F401

__all__ = [
    "ParallelStore",
    "_make_hccl_premul_sum",
    "all_gather_into_tensor_uneven",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
    "reinit_process_group",
]

is_available = dist.is_available


def _create_hccl(group: Any, options: Any) -> Any:
    hccl = C.distributed.ProcessGroupHCCL
    # Code written for CUDA passes NCCL's options, which the vendor ignores.
    if not isinstance(options, hccl.Options):
        options = hccl.Options()
    options._timeout = group.timeout
    options.group_id = group.group_id
    options.global_ranks_in_group = group.global_ranks_in_group
    return hccl(group.store, group.group_rank, group.group_size, options)


def _register() -> None:
    # The first back end of a device becomes its default.
    _backends.add("hccl", "npu", _create_hccl)
    _backends.add("lccl", "npu", _backends.plain_factory(C.distributed.ProcessGroupLCCL))
    dist.register_rendezvous_handler("parallel", _rendezvous)

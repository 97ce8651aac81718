"""The functions that the vendor adds to PyTorch's collectives."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from anypu._native import C

from ..utils._error_code import ErrCode, dist_error

_make_hccl_premul_sum = dist._make_nccl_premul_sum


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True
) -> dist.ProcessGroup | None:
    """Makes a group usable again after a failure. All of its ranks must call this, and then a collective.

    With `rebuild_link`, it acts on one group and returns it. Without, it acts on every npu group.
    """
    group = group or distributed_c10d._get_default_group()
    for each in [group] if rebuild_link else distributed_c10d._world.pg_map:
        if torch.device("npu") in each._device_types:
            backend: Any = each._get_backend(torch.device("npu"))
            if isinstance(backend, C.distributed.ProcessGroupHCCL | C.distributed.ProcessGroupLCCL):
                backend._reconnect()
    return group if rebuild_link else None


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduces `input`, and gives each rank its number of rows. Equal numbers, if none are given."""
    if not _takes_part("reduce_scatter_tensor_uneven", group, output, input):
        return None
    return dist.reduce_scatter(output, _split_rows(input, input_split_sizes, group), op, group, async_op)


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Fills `output` with each rank's number of rows. Equal numbers, if none are given."""
    if not _takes_part("all_gather_into_tensor_uneven", group, output, input):
        return None
    return dist.all_gather(_split_rows(output, output_split_sizes, group), input, group, async_op)


def _with_gather_limits(gather: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gather)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(gather).bind(*arguments, **keywords).arguments
        group = given.get("group") or dist.group.WORLD
        if C.npu.has_vendor_limits() and isinstance(group, dist.ProcessGroup):
            tensor = given.get("tensor")
            device = distributed_c10d._get_object_coll_device(group) if tensor is None else tensor.device
            if torch.device(device).type == "npu":
                if given.get("group_dst") is not None:
                    raise TypeError(
                        f"{gather.__name__}() on npu takes no group_dst; give the global rank as dst"
                    )
                if dist.get_rank() == (given.get("dst") or 0):
                    warnings.warn(
                        "A card runs gather as an all-gather, which needs memory on every rank", stacklevel=2
                    )
        return gather(*arguments, **keywords)

    return limited


def _takes_part(name: str, group: dist.ProcessGroup | None, *tensors: torch.Tensor) -> bool:
    if distributed_c10d._rank_not_in_group(group):
        distributed_c10d._warn_not_in_group(name)
        return False
    if any(tensor.device.type != "npu" for tensor in tensors):
        warnings.warn(f"{name} did nothing: it takes npu tensors only", stacklevel=3)
        return False
    return True


def _split_rows(
    tensor: torch.Tensor, sizes: Sequence[int] | None, group: dist.ProcessGroup | None
) -> list[torch.Tensor]:
    ranks, rows = dist.get_world_size(group), len(tensor)
    sizes = list(sizes or [rows // ranks] * ranks)
    if len(sizes) != ranks or sum(sizes) != rows:
        reason = f"The split sizes {sizes} do not divide {rows} rows among {ranks} ranks"
        raise RuntimeError(reason + dist_error(ErrCode.PARAM))
    return list(tensor.detach().split_with_sizes(sizes))

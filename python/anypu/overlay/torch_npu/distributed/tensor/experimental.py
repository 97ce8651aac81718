"""PyTorch's context parallelism, whose ring knows only CUDA's attention operators, taught that of `npu`."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, experimental

from ...utils._error_code import unsupported

__all__ = ["context_parallel"]

_FORWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default
_SEQUENCE = 2
_ring: Any = sys.modules[inspect.unwrap(experimental.context_parallel).__globals__["__name__"]]


def _run_in_ring(
    ring: Callable[..., tuple[Any, ...]],
    sharded: int,
    operator: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, ...]:
    """The first `sharded` results are divided as the query is."""
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    if given.get("attn_bias") is not None:
        raise unsupported("context_parallel with a mask", "the ring divides only causal attention")
    mesh, placements = given["query"].device_mesh, given["query"].placements
    local = {name: each._local_tensor if isinstance(each, DTensor) else each for name, each in given.items()}
    extra = {"grad_out_name": "grad_out"} if operator is _BACKWARD else {}
    results = ring(mesh.get_group(), _SEQUENCE, operator, **local, **extra)
    return *(DTensor.from_local(each, mesh, placements) for each in results[:sharded]), *results[sharded:]


_HANDLERS = {
    _FORWARD: lambda *call: _run_in_ring(_ring._templated_ring_attention, 2, *call),
    _BACKWARD: lambda *call: _run_in_ring(_ring._templated_ring_attention_backward, 3, *call),
}


@contextlib.contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: list[torch.Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[torch.Tensor] | None = None,
) -> Generator[None, None, None]:
    """Divides the buffers along their sequences, and runs `scaled_dot_product_attention` round the mesh."""
    if not hasattr(_ring, "custom_ops"):
        raise unsupported("context_parallel", "this PyTorch's ring is older than the vendor's function")
    _ring.custom_ops.update(_HANDLERS)
    with experimental.context_parallel(
        mesh, buffers=buffers, buffer_seq_dims=buffer_seq_dims, no_restore_buffers=no_restore_buffers
    ):
        yield

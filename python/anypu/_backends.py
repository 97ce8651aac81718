"""Names anypu's collective back ends to torch.distributed."""

import atexit
import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._native import C

# Called with PyTorch's _DistributedBackendOptions and the user's pg_options.
Factory = Callable[[Any, Any], Any]

_names: set[str] = set()
# `backends` holds what has been made for the group that this thread is creating, by device type.
_creating = threading.local()


def register() -> None:
    """Registers `shm`. Gloo stays the CPU's default."""
    add("shm", "cpu", plain_factory(C.distributed.ProcessGroupShm))


def plain_factory(backend: type) -> Factory:
    """For a back end that has no options."""
    return lambda group, _: backend(
        group.store, group.group_rank, group.group_size, group.timeout, group.global_ranks_in_group
    )


def add(name: str, device_type: str, factory: Factory) -> None:
    if name in _names:
        return
    if not _names:
        helper = distributed_c10d._new_process_group_helper
        distributed_c10d._new_process_group_helper = _completing_groups(helper)
        atexit.register(C.distributed.drain_queues, timedelta(seconds=2))
    _names.add(name)

    def create(group: Any, options: Any) -> Any:
        backend = factory(group, options)
        getattr(_creating, "backends", {})[device_type] = backend
        return backend

    dist.Backend.register_backend(name, create, extended_api=True, devices=[device_type])


def _completing_groups(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """Mends two things that PyTorch gets wrong once any back end is registered from outside.

    A group named like "cpu:gloo" is left without a default back end, so that registering `shm` would
    change programs that never use it. And a group has one slot for all such back ends, so that in
    "cpu:shm,npu:hccl" the first would serve both devices.
    """
    slots = dist.ProcessGroup.BackendType

    @functools.wraps(new_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        ours = _creating.backends = {}
        try:
            group, store = new_group(*args, **kwargs)
        finally:
            del _creating.backends
        if type(group) is not dist.ProcessGroup:
            return group, store
        for device_type, backend in list(ours.items())[1:]:
            group._register_backend(torch.device(device_type), slots.UNDEFINED, backend)
        has_gloo = ":gloo" in distributed_c10d._world.pg_backend_config.get(group, "")
        if has_gloo and group.name() == "undefined":
            group._set_default_backend(slots.GLOO)
        elif ours and not has_gloo and group.name() != "nccl":
            group._set_default_backend(slots.CUSTOM)
        return group, store

    return wrapper

"""Names anypu's collective back ends to torch.distributed."""

import atexit
import functools
import inspect
import threading
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ._integration.patching import Patch, apply_patches
from ._native import C

# Called with PyTorch's _DistributedBackendOptions and the user's pg_options.
Factory = Callable[[Any, Any], Any]

_names: set[str] = set()
# Maps the name of the group that this thread is creating to what has been made for it, by device type.
_creating = threading.local()


class _RegistersShm:
    """Stands as `Backend.SHM`, which PyTorch reads whenever a program names that back end."""

    def __get__(self, *_: object) -> str:
        register()
        return "shm"


def reserve() -> None:
    """Makes `shm` a known name. Registering it would change how PyTorch makes other groups, so that waits."""
    atexit.register(C.distributed.drain_queues, timedelta(seconds=2))
    if "shm" not in dist.Backend.backend_list:
        dist.Backend.backend_list.append("shm")
        dist.Backend.SHM = _RegistersShm()  # type: ignore[attr-defined]


def register() -> None:
    """Registers `shm`. Gloo stays the CPU's default."""
    dist.Backend.SHM = "shm"  # type: ignore[attr-defined]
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
        apply_patches(BACKEND_PATCHES)
    _names.add(name)

    def create(group: Any, options: Any) -> Any:
        backend = factory(group, options)
        vars(_creating).setdefault(group.group_id, {})[device_type] = backend
        return backend

    defaults = dist.Backend.default_device_backend_map
    default = defaults.get(device_type, name)
    dist.Backend.register_backend(name, create, extended_api=True, devices=[device_type])
    # Old releases make each new back end its device's default.
    if default in _names:
        defaults[device_type] = default


def _is_gloo(backend: Any) -> bool:
    """Some back ends, such as an old release's `fake`, raise when they are asked for their name."""
    return type(getattr(backend, "wrapped_pg", backend)).__name__ == "ProcessGroupGloo"


def _complete(group: dist.ProcessGroup, ours: dict[str, Any]) -> None:
    slots = dist.ProcessGroup.BackendType
    for device_type, backend in list(ours.items())[1:]:
        group._register_backend(torch.device(device_type), slots.UNDEFINED, backend)
    # transfer_to_npu would ask Gloo's group for npu in the place of cuda.
    backend_for = inspect.unwrap(dist.ProcessGroup._get_backend)
    has_gloo = any(_is_gloo(backend_for(group, device)) for device in group._device_types)
    if has_gloo and group.name() == "undefined":
        group._set_default_backend(slots.GLOO)
    elif ours and not has_gloo and group.name() != "nccl":
        group._set_default_backend(slots.CUSTOM)


def _complete_groups(c10d: ModuleType) -> None:
    """It wraps the last step of making a group, since the first use of `shm` comes during the making."""
    original = c10d._register_process_group

    @functools.wraps(original)
    def register_group(name: str, group: Any) -> None:
        ours = vars(_creating).get(name, {})
        vars(_creating).clear()
        if type(group) is dist.ProcessGroup:
            _complete(group, ours)
        original(name, group)

    vars(c10d)["_register_process_group"] = register_group


BACKEND_PATCHES = [
    Patch(
        "torch.distributed.distributed_c10d",
        "_register_process_group",
        'Once a back end is registered from outside, a group like "cpu:gloo" has no default back end, and in '
        '"cpu:shm,npu:hccl" the first would serve both devices.',
        _complete_groups,
    )
]

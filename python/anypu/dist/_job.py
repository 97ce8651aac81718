"""Joining a job, and this process's place in it."""

import atexit
import os
import sys
from datetime import timedelta

import torch.distributed as c10d

from .._device import DeviceLike, device_type
from .._integration.failures import failing_the_process
from .._native import C


def backend(device: DeviceLike = None, with_cpu: bool = False) -> str:
    """The back end for a device. `with_cpu` adds one for CPU tensors, as in "cpu:gloo,npu:hccl"."""
    return C.portable.backend(device_type(device), with_cpu)


def default_backend() -> str:
    """What `init` picks: the device's back end, or the CPU's if this PyTorch lacks that one."""
    return backend() if c10d.is_backend_available(backend()) else backend("cpu")


def init(backend: str | None = None, timeout: timedelta | float = timedelta(minutes=30)) -> None:
    """Makes torch.distributed's default group, unless it exists, and sets the local rank's device.

    Works under torchrun, mpirun and srun, and alone. A timeout given as a number is in seconds.
    """
    if c10d.is_initialized():
        C.portable.adopt_default_group()
        return
    if not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    if timeout <= timedelta(0):
        raise ValueError(f"dist.init: the timeout must be positive, but is {timeout.total_seconds()} s")
    name = "".join((backend or default_backend()).lower().split())
    if ":" not in name and not c10d.is_backend_available(name):
        choices = ", ".join(available_backends())
        raise ValueError(f"dist.init: there is no back end named {backend!r}. The choices are {choices}.")
    store = C.portable.open_store(timeout)
    c10d.init_process_group(name, store=store, rank=rank(), world_size=world_size(), timeout=timeout)
    atexit.unregister(_shutdown_at_exit)
    atexit.register(_shutdown_at_exit, os.getpid())


@failing_the_process()
def _shutdown_at_exit(owner: int) -> None:
    """A group that outlives the interpreter can abort the process as it ends."""
    # After an uncaught exception, an orderly shutdown could wait for collectives that will never finish.
    if os.getpid() == owner and not hasattr(sys, "last_value"):
        shutdown()


def available_backends() -> list[str]:
    names = [name for name in c10d.Backend.backend_list if name not in ("undefined", "fake")]
    return [name for name in names if c10d.is_backend_available(name)]


def shutdown() -> None:
    """Destroys the default group, if there is one. `init` may be called again."""
    if c10d.is_initialized():
        c10d.destroy_process_group()
    C.portable.shutdown()


def is_distributed() -> bool:
    """Whether a launcher started this process, or the default group has several ranks."""
    return C.portable.is_distributed()


def rank() -> int:
    """This process's rank in the job."""
    return C.portable.rank()


def world_size() -> int:
    """The number of ranks in the job."""
    return C.portable.world_size()


def local_rank() -> int:
    """This process's rank on its host."""
    return C.portable.local_rank()


def local_world_size() -> int:
    """The number of ranks on this host."""
    return C.portable.local_world_size()

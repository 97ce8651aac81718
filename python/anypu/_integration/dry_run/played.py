"""Lets some ranks of a job run without the others. collectives/played_peers.h has what collectives give."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch.distributed as dist

from _anypu_launch.inherit import FITS_VARIABLE
from anypu._native import C

from ..patching import Patch


def _meet_in_a_file(rendezvous: ModuleType) -> None:
    def create_store(hostname: str, port: int, rank: int, world_size: int, timeout: Any, *_: Any) -> Any:
        store = dist.FileStore(os.path.join(os.environ[FITS_VARIABLE], f"store-{port}"))
        store.set_timeout(timeout)
        return store

    vars(rendezvous)["_create_c10d_store"] = create_store


class ProcessGroupGloo(C.distributed.ProcessGroupShm):
    """PyTorch gives it the ranks of its group only once it is made, so it takes them from its maker."""

    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        maker = sys._getframe(1)
        super().__init__(store, rank, size, timeout, maker.f_locals.get("global_ranks_in_group", []))

    # PyTorch writes Gloo's options here.
    options = SimpleNamespace()


def _from_a_peer(function: Callable[..., Any], is_broadcast: bool) -> Callable[..., Any]:
    """An object cannot be made up, so the caller keeps its own, or learns that it has none."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        sender, group = given.get("src") or 0, given.get("group")
        if given.get("group_src") is not None:
            sender = dist.get_global_rank(
                group or dist.distributed_c10d._get_default_group(), given["group_src"]
            )
        if sender in C.npu.played_ranks() if is_broadcast else sender == dist.get_rank():
            return function(*args, **kwargs)
        if not is_broadcast:
            raise RuntimeError(
                f"{function.__name__} needs an object from rank {sender}, and a rank of --world runs alone. "
                "Run all ranks, with --nproc."
            )

    return guarded


def _patch_c10d(c10d: ModuleType) -> None:
    vars(c10d)["ProcessGroupGloo"] = ProcessGroupGloo
    vars(c10d)["monitored_barrier"] = vars(dist)["monitored_barrier"] = lambda *_, **__: None
    for name in ("broadcast_object_list", "scatter_object_list", "recv_object_list"):
        vars(c10d)[name] = vars(dist)[name] = _from_a_peer(vars(c10d)[name], name.startswith("broadcast"))


def _load_alone(loader: ModuleType) -> None:
    load = loader._load_state_dict
    vars(loader)["_load_state_dict"] = lambda **given: load(**given | {"no_dist": True})


PLAYED_PATCHES = [
    Patch(
        "torch.distributed.rendezvous",
        "_create_c10d_store",
        "A store would wait for all ranks.",
        _meet_in_a_file,
    ),
    Patch(
        "torch.distributed.distributed_c10d",
        "ProcessGroupGloo monitored_barrier broadcast_object_list scatter_object_list recv_object_list",
        "Gloo would wait for all ranks, and no peer sends objects.",
        _patch_c10d,
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict_loader",
        "_load_state_dict",
        "No coordinator sends a plan.",
        _load_alone,
    ),
]

"""Looking into the allocator, and keeping memory apart in pools."""

import contextlib
import os
import pickle
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error, unsupported
from ._device import DeviceLike, existing_index, init

_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
}


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    index = existing_index(device)
    stats = C.npu.memory_stats(index)
    lines = [
        f"Memory of npu:{index}, with {stats['num_ooms']} OOMs and {stats['num_alloc_retries']} retries",
        f"{'':24}{'Current':>14}{'Peak':>14}{'Allocated':>14}{'Freed':>14}",
    ]
    for key, title in _SUMMARY_ROWS.items():
        pools = {"all": title, "large_pool": "  from large pool", "small_pool": "  from small pool"}
        for pool, label in list(pools.items())[: 1 if abbreviated else None]:
            figures = (
                f"{n / 2**20:,.2f} MiB" if "bytes" in key else f"{n:,}" for n in stats[key][pool].values()
            )
            lines.append(f"{label:24}" + "".join(f"{figure:>14}" for figure in figures))
    return "\n".join(lines) + "\n"


def record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    **_: object,
) -> None:
    """Records Python stacks of allocations, and with "all" every step too. None stops it."""
    if enabled not in ("all", "state", None, True, False):
        raise ValueError(
            f'enabled must be "all", "state" or None, not {enabled!r}' + pta_error(ErrCode.VALUE)
        )
    C.npu.record_memory_history(max_entries if enabled in ("all", True) else 0, bool(enabled and context))


def snapshot(device: DeviceLike = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    """Every device's segments and recorded steps, in the format of PyTorch's memory viewer."""
    taken = C.npu.memory_snapshot()
    # Older releases of PyTorch keep no record of a compiled graph's nodes.
    augment = getattr(torch._utils, "_augment_memory_snapshot_stack_traces", None)
    return augment(taken) if augment_with_fx_traces and augment else taken


def dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    with open(filename, "wb") as file:
        pickle.dump(snapshot(None, augment_with_fx_traces), file)


def memory_snapshot(mempool_id: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """The segments of one pool, or all."""
    segments = snapshot()["segments"]
    return [each for each in segments if mempool_id is None or each["segment_pool_id"] == tuple(mempool_id)]


def set_allocator_settings(env: str) -> None:
    """Takes the text of PYTORCH_NPU_ALLOC_CONF."""
    C.npu.set_allocator_options(env)


class SegmentOwner(Protocol):
    def on_made(self, device: int, size: int, address: int) -> None: ...
    def on_returned(self, address: int) -> None: ...


# By the library's path and the names of its two functions. Substitutes add themselves.
substitute_allocators: dict[tuple[str, str, str], SegmentOwner] = {}


class NPUPluggableAllocator:
    """A library's functions as the source of a `MemPool`'s segments. The library must be a substitute."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        key = path_to_so_file, alloc_fn_name, free_fn_name
        if key not in substitute_allocators:
            raise unsupported("torch.npu.NPUPluggableAllocator", "it would have to call a card's driver")
        self._allocator = substitute_allocators[key]

    def allocator(self) -> SegmentOwner:
        return self._allocator


class MemPool:
    """Memory of the current device that is kept apart for as long as this object lives.

    With `use_on_oom` its free blocks serve other requests that would fail. With `no_split` they stay whole.
    """

    def __init__(self, allocator: object = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        if allocator is not None and allocator not in substitute_allocators.values():
            raise unsupported("A MemPool's own allocator", "it would have to call a card's driver")
        init()
        self.id: tuple[int, int] = C.npu.new_pool_id()
        self.allocator = allocator
        self._device, self._open_blocks = existing_index(None), 0
        C.npu.open_pool(self._device, self.id, use_on_oom, no_split)
        if allocator is not None:
            C.npu.give_pool_to(self._device, self.id, allocator)
        weakref.finalize(self, C.npu.close_pool, self._device, self.id).atexit = False

    def use_count(self) -> int:
        """Counts this object, and the graphs and `use_mem_pool` blocks that use the pool."""
        return C.npu.pool_users(self._device, self.id) + self._open_blocks

    def snapshot(self) -> list[dict[str, Any]]:
        return memory_snapshot(self.id)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """Sends this thread's allocations on the device to the pool."""
    outer = C.npu.exchange_thread_pool((existing_index(device), pool.id))
    pool._open_blocks += 1
    try:
        yield
    finally:
        pool._open_blocks -= 1
        C.npu.exchange_thread_pool(outer)

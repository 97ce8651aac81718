"""Ranks and collectives that behave the same on every device and back end."""

from ._collectives import (
    all_gather,
    all_gather_object,
    all_reduce,
    barrier,
    broadcast,
    broadcast_object,
    main_process_first,
)
from ._job import backend, init, is_distributed, local_rank, local_world_size, rank, shutdown, world_size

__all__ = [
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "backend",
    "barrier",
    "broadcast",
    "broadcast_object",
    "init",
    "is_distributed",
    "local_rank",
    "local_world_size",
    "main_process_first",
    "rank",
    "shutdown",
    "world_size",
]

"""The vendor's store for large jobs, served here by PyTorch's own."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist


class ParallelStore(dist.TCPStore):
    """A TCPStore. `agent_run`, `agent_pid` and `enable_tiered` only tune the vendor's server."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 29500,
        world_size: int = -1,
        agent_run: bool = False,
        agent_pid: int = -1,
        is_server: bool = False,
        enable_tiered: bool = False,
        timeout: timedelta = timedelta(seconds=300),
        wait_workers: bool = True,
        multi_tenant: bool = False,
    ) -> None:
        ranks = world_size if world_size > 0 else None
        super().__init__(host, port, ranks, is_server, timeout, wait_workers, multi_tenant)

    def set(self, key: str, value: str) -> None:
        """Returns once the server has the value, as the vendor's does. PyTorch's only sends it."""
        super().set(key, value)
        self.check([key])


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """Treats parallel://host:port as tcp://host:port, with the rank and size from the launcher if need be."""
    parts = urlparse(url)
    numbers = [-1, -1] if parts.query else [int(os.environ.get(name, -1)) for name in ("RANK", "WORLD_SIZE")]
    return dist.rendezvous(parts._replace(scheme="tcp").geturl(), *numbers, **options)

"""DDP on CPU tensors over `shm` and over Gloo, on a model whose gradients are large beside its work."""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import anypu  # noqa: F401  (registers `shm`)

RANKS = 2


def measure(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    batch = torch.randn(4, 1024)

    def trainer(backend: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
        group = dist.new_group(backend=backend)
        ddp = nn.parallel.DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        return ddp, torch.optim.SGD(model.parameters(), lr=1e-3)

    def seconds(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(4):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - start) / 4

    sides = [trainer("gloo"), trainer("shm")]
    turns = [[seconds(*side) for side in sides] for _ in range(22)][1:]
    if rank == 0:
        gloo, shm = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
        ratio = statistics.median(gloo / shm for gloo, shm in turns)
        print(
            f"\nDDP, 8.4 M parameters: Gloo {gloo:.1f} ms a step, shm {shm:.1f} ms, {ratio:.2f} times faster"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (folder,), nprocs=RANKS)

"""Times `shm` and `hccl` beside Gloo from Python, and the engine beside Open MPI from C++.

Peers take turns in the same processes, and each figure is the median of several rounds on the slowest rank.
A size is that of the larger buffer, in float32.
"rewritten" is MPI/engine with the input written before each call.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import anypu

SIZES = {"4 B": 4, "64 KiB": 2**16, "1 MiB": 2**20, "64 MiB": 2**26}
BACKENDS = [("cpu", "gloo"), ("cpu", "shm"), ("npu", "hccl")]
BUILD = Path(__file__).parents[1] / "build/dev"
Times = dict[tuple[str, int], list[float]]


def operations(size: int, device: str, group: dist.ProcessGroup) -> dict[str, Callable[[], object]]:
    part = max(size // 4 // group.size(), 1)
    tensor = torch.zeros(size // 4, device=device)
    whole, other, piece = (torch.zeros(n, device=device) for n in (part * group.size(),) * 2 + (part,))
    return {
        "all_reduce": lambda: dist.all_reduce(tensor, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, piece, group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(piece, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
    }


def microseconds(call: Callable[[], object], repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.accelerator.synchronize()
    each = torch.tensor((time.perf_counter() - start) * 1e6 / repeats)
    dist.all_reduce(each, dist.ReduceOp.MAX)
    return each.item()


def time_python(rank: int, ranks: int, folder: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    anypu.npu.enable(devices=ranks)
    torch.accelerator.set_device_index(rank)
    dist.init_process_group("shm", f"file://{folder}/store", rank=rank, world_size=ranks)
    groups = [(device, dist.new_group(backend=name)) for device, name in BACKENDS]
    times: Times = {}
    for size in SIZES.values():
        peers = [operations(size, device, group) for device, group in groups]
        for name in peers[0]:
            calls = [peer[name] for peer in peers]
            repeats = [max(1, int(3e4 / min(microseconds(call, n) for n in (1, 2)))) for call in calls]
            rounds = [list(map(microseconds, calls, repeats)) for _ in range(5)]
            times[name, size] = [statistics.median(column) for column in zip(*rounds, strict=True)]
    if rank == 0:
        torch.save(times, f"{folder}/times")
    dist.destroy_process_group()


def time_cpp(ranks: int, folder: str) -> Times:
    local = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    program = [BUILD / "bench/collectives_vs_mpi", folder, *map(str, SIZES.values())]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", *local, "-n", str(ranks)]
    rows = map(str.split, subprocess.check_output([*mpirun, *program], text=True).splitlines())
    return {(name, int(size)): list(map(float, times)) for name, size, *times in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    counts = parser.parse_args().ranks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    subprocess.run(
        ["cmake", "--build", BUILD, "-t", "collectives_vs_mpi"], check=True, stdout=subprocess.DEVNULL
    )

    titles = ["Gloo", "shm", "hccl", "Gloo/shm", "Gloo/hccl", "Open MPI", "engine", "MPI/engine", "rewritten"]
    print(f"Microseconds a call, on {len(os.sched_getaffinity(0))} cores")
    print(f"{'ranks':<6}{'operation':<15}{'size':>7}" + "".join(f"{title:>11}" for title in titles))
    for ranks in counts:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(time_python, (ranks, folder), nprocs=ranks)
            python, cpp = torch.load(f"{folder}/times"), time_cpp(ranks, folder)
        for name in dict.fromkeys(name for name, _ in python):
            for label, size in SIZES.items():
                (gloo, shm, hccl), (engine, mpi, *written) = python[name, size], cpp[name, size]
                figures = [gloo, shm, hccl, gloo / shm, gloo / hccl, mpi, engine, mpi / engine]
                figures.append(written[1] / written[0])
                print(f"{ranks:<6}{name:<15}{label:>7}" + "".join(f"{figure:>11.1f}" for figure in figures))


if __name__ == "__main__":
    main()

"""Runs one test on several ranks. Each is a pytest process, so fixtures and parameters work."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

# Holds the file at which the ranks meet.
RANK_VARIABLE = "_ANYPU_TEST_RANKS"


def run_test(item: pytest.Function, count: int, timeout: float = 300) -> None:
    """Fails with the output of the rank that failed first."""
    from .environment import switch_on_variables
    from .run import threads_per_rank

    devices = max(count, int(os.environ.get("ANYPU_DEVICES") or 0))
    test = "::".join([str(item.path), item.nodeid.partition("::")[2]])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--no-header", test]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared = {"OMP_NUM_THREADS": str(threads_per_rank(count)), **os.environ}
        shared |= switch_on_variables({"devices": str(devices)})
        shared |= {
            RANK_VARIABLE: str(folder / "store"),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
        }
        # Overrides an --npu or a -n of the project's own options.
        command += [f"--npu={devices}", *(["-n0"] if item.config.pluginmanager.hasplugin("xdist") else [])]
        processes = []
        for rank in range(count):
            log = stack.enter_context((folder / str(rank)).open("w"))
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        failure = _first_failure(processes, timeout)
        if failure is not None:
            rank, what = failure
            # Its peers fail too once it has gone, and may exit sooner, so the ranks note who was first.
            with contextlib.suppress(FileNotFoundError, subprocess.TimeoutExpired):
                rank, what = int(os.readlink(folder / "store.failed")), "failed"
                processes[rank].wait(30)
            output = (folder / str(rank)).read_text(errors="replace")
            pytest.fail(f"Rank {rank} of {count} {what}:\n{output}", pytrace=False)


def _first_failure(processes: list[subprocess.Popen[bytes]], timeout: float) -> tuple[int, str] | None:
    deadline = time.monotonic() + timeout
    while True:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                return rank, f"failed with status {status}"
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return statuses.index(None), f"was still running after {timeout} s"
        time.sleep(0.01)


def note_failure() -> None:
    with contextlib.suppress(FileExistsError):
        os.symlink(os.environ["RANK"], os.environ[RANK_VARIABLE] + ".failed")


def join_group() -> None:
    import torch

    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.accelerator.set_device_index(rank)
    store = torch.distributed.FileStore(os.environ[RANK_VARIABLE], count)
    torch.distributed.init_process_group("hccl", store=store, rank=rank, world_size=count)

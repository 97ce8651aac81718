"""Starts processes in a clean environment, and runs a module of cases in them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
ON_GPU = os.environ.get("ANYPU_ON") == "cuda"
TIMEOUT = 280

_INHERITED = (
    "ANYPU_",
    "MASTER_",
    "SLURM_",
    "OMPI_",
    "PMI",
    "TORCHELASTIC_",
    "ASCEND_",
    "LOCAL_",
    "RANK",
    "WORLD_SIZE",
)


def environment(**variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    clean.update({"ANYPU_ON": "cuda"} if ON_GPU else {})
    clean.update(
        PYTHONPATH=f"{TESTS}{os.pathsep}{TESTS.parent / 'support'}",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    if "ANYPU_DEVICES" in os.environ and not ON_GPU:
        clean.pop("CUDA_VISIBLE_DEVICES", None)
    clean["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{clean.get('PATH', os.defpath)}"
    return clean | {name: str(value) for name, value in variables.items()}


def run(command, **variables):
    command = [str(part) for part in command]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=TIMEOUT
    )


def output_of(command, **variables):
    result = run(command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mpirun(ranks):
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *loopback, "-n", ranks]


def run_ranks(command, environments):
    """One process for each environment. Returns their exit statuses and outputs."""
    command = [str(part) for part in command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen(command, env=environment(**variables), **pipes) for variables in environments
    ]
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def torchrun_environments(size, **variables):
    shared = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    return [{"RANK": rank, "LOCAL_RANK": rank, **shared, **variables} for rank in range(size)]


def case_names(module):
    return [name for name in vars(module) if name.startswith("case_")]


class Outcomes:
    """Runs `worker.py` once on each rank, and keeps what each case raised there."""

    def __init__(self, folder, module, device, environments, *arguments):
        worker = [sys.executable, "-m", "portable.worker", folder, module.__name__, device, *arguments]
        self.processes = run_ranks(worker, environments)
        self.ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("outcomes-*.json"))]

    def check(self, case):
        assert len(self.ranks) == len(self.processes), self.processes
        for outcomes in self.ranks:
            assert case in outcomes, self.processes
            assert outcomes[case] is None, outcomes[case]

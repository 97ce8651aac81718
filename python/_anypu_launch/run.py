"""Turns the command given to `anypu run` into the program to execute."""

import math
import os
import shutil
import socket
import sys
from pathlib import Path

from .environment import TOOLKIT


def resolve(command: list[str], ranks: int | None) -> list[str]:
    """Returns the full argument list. Raises ValueError if there is nothing by that name."""
    name, *arguments = command
    is_script = name.endswith(".py")
    program = name if is_script else _find_program(name)
    if program is None or not Path(program).is_file():
        wanted = "a .py file, a program's path, or a command on PATH"
        raise ValueError(f"cannot run {name!r}: there is no such file or command. Give {wanted}")
    if ranks is None:
        return [*([sys.executable] if is_script else []), program, *arguments]
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={_free_port()}"),
        *([] if is_script else ["--no-python"]),
        # Keeps torchrun from reading the command's options as abbreviations of its own.
        *("--", program, *arguments),
    ]


def threads_per_rank(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # No container, or one without a CPU limit.
    return max(1, cores // ranks)


def _find_program(name: str) -> str | None:
    # `.venv/bin/anypu run pytest` means that environment's pytest, even when it is not activated.
    folders = [str(TOOLKIT / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

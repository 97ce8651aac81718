"""Runs a trainer on some ranks, and reads its log."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

BIN = Path(sys.executable).parent
STEPS = 4


class Curve(NamedTuple):
    losses: list[float]
    gradient_norms: list[float]


def train(folder, ranks, command, *, paths, expect=(), **variables):
    """It fails on a refusal or a CPU fallback, and unless `expect` ran on npu."""
    folder.mkdir(exist_ok=True)
    options = ["--nproc", ranks, "--fail-on", "refused", "--expect", ",".join(expect or ["any"])]
    variables |= {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    log = folder / "output.txt"
    with open(log, "w") as output:
        process = subprocess.Popen(
            list(map(str, [BIN / "anypu", "run", *options, *command])),
            cwd=folder,
            env=os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = process.wait(1500)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text()
    assert status == 0, f"{text[-3000:]}\nAll of it is in {log}"
    assert not re.findall(r"operator '(\S+)' is not currently supported", text)
    steps = re.findall(r"iteration +\d+/.*?\| (?:lm )?loss: (\S+) \|.*?grad norm: (\S+) \|", text)
    return Curve([float(loss) for loss, _ in steps], [float(norm) for _, norm in steps])


def assert_follows(curve, reference):
    """The gradients' norm shows a wrong backward pass at once, which the loss would hide for some steps."""
    print(f"{curve}\n{reference}")
    assert len(reference.losses) == STEPS
    assert curve.losses == pytest.approx(reference.losses, rel=2e-3)
    assert curve.gradient_norms == pytest.approx(reference.gradient_norms, rel=2e-2)

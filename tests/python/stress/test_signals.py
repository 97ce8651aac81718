"""Ctrl-C and SIGTERM at any moment of a two-rank job, from the launcher's start on."""

import contextlib
import functools
import os
import random
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from stress.usage import SCALE
from support import ANYPU, clean_environment

TRAINS_FOR_EVER = """
import itertools, torch, torch.distributed as dist
dist.init_process_group("hccl")
torch.npu.set_device(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).npu())
loader = torch.utils.data.DataLoader(torch.randn(4096, 256), 64, num_workers=1, pin_memory=True)
for epoch in itertools.count():
    for batch in loader:
        model(batch.npu(non_blocking=True)).sum().backward()
    print("training", flush=True)
"""


def processes_marked(mark):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [int(folder.name)] if mark.encode() in (folder / "environ").read_bytes() else []
    return found


@pytest.mark.parametrize("seed", range(4 * min(SCALE, 10)))
def test_no_process_is_left(seed, tmp_path):
    script, mark, moment = tmp_path / "train.py", uuid.uuid4().hex, random.Random(seed).random()
    script.write_text(TRAINS_FOR_EVER)
    environment = clean_environment(STRESS_MARK=mark, GLOO_SOCKET_IFNAME="lo")
    with open(tmp_path / "errors", "w") as errors:
        options = {"stdout": subprocess.PIPE, "stderr": errors, "start_new_session": True}
        job = subprocess.Popen([ANYPU, "run", "--nproc", "2", script], env=environment, **options)
    try:
        while_training = seed % 4 < 2
        assert not while_training or job.stdout.readline().startswith(b"training")
        time.sleep(moment if while_training else 6 * moment)
        # A terminal signals the whole group, and a scheduler the one process.
        stop = functools.partial(os.killpg, job.pid, signal.SIGINT) if seed % 2 else job.terminate
        stop()
        if not while_training:
            # Python drops a KeyboardInterrupt that lands in an import's finalizer. The user then asks again.
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(45)
            if job.poll() is None:
                stop()
        assert job.wait(25) != 0
        deadline = time.monotonic() + 20
        while processes_marked(mark) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert processes_marked(mark) == [], (tmp_path / "errors").read_text()
    finally:
        for process in processes_marked(mark):
            os.kill(process, signal.SIGKILL)
        job.stdout.close()

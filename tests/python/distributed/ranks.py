"""Ranks as real processes, which stay up between tests and run whatever function they are sent."""

import faulthandler
import multiprocessing.forkserver
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import anypu.npu
from support import clean_environment

# Forking from a process that has imported PyTorch saves each rank two seconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch", "pytest", "numpy"])
PATIENCE = 240


def _start_server_without_the_device():
    path = [folder for folder in sys.path if not folder.endswith("overlay")]
    with mock.patch.dict(os.environ, clean_environment(), clear=True), mock.patch("sys.path", path):
        multiprocessing.forkserver.ensure_running()


def _serve(connection, rank, size, npu):
    faulthandler.enable()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if npu is not None:
        anypu.npu.enable(devices=size, **npu)
        torch.npu.set_device(rank)
        torch.npu.conv.allow_hf32 = False
    while request := connection.recv():
        function, arguments = request
        try:
            connection.send((True, getattr(function, "body", function)(*arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


def join(backend, folder, seconds=PATIENCE // 2):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=size, rank=rank)


def device():
    return torch.device("npu" if anypu.npu.is_enabled() else "cpu")


def synchronize():
    if anypu.npu.is_enabled():
        torch.accelerator.synchronize()


class Ranks:
    """`npu` holds the options with which the device is switched on, if it is to be."""

    def __init__(self, size, npu=None):
        _start_server_without_the_device()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = _processes.Pipe()
            self.connections.append(ours)
            self.processes.append(_processes.Process(target=_serve, args=(theirs, rank, size, npu)))
            self.processes[-1].start()

    @classmethod
    def for_backend(cls, size, backend, **options):
        return cls(size, npu=options if "ccl" in backend else None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def start(self, ranks, function, *arguments):
        for rank in ranks:
            self.connections[rank].send((function, arguments))

    def results(self, ranks):
        answers = []
        for rank in ranks:
            assert self.connections[rank].poll(PATIENCE), f"rank {rank} hangs; the others said {answers}"
            answers.append(self.connections[rank].recv())
        failures = [text for succeeded, text in answers if not succeeded]
        assert not failures, "\n".join(dict.fromkeys(failures))
        return [value for _, value in answers]

    def run(self, function, *arguments, on=None):
        ranks = range(len(self.processes)) if on is None else on
        self.start(ranks, function, *arguments)
        return self.results(ranks)

    def exit_statuses(self):
        for connection in self.connections:
            connection.send(None)
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]


def on_every_rank(body):
    """Makes a test that calls `body(rank, size)` on each rank of the module's `job` fixture."""

    def test(job):
        job.run(test)

    test.body = lambda: body(dist.get_rank(), dist.get_world_size())
    test.__module__, test.__qualname__ = body.__module__, body.__qualname__
    return test


def joined(size, backend, tmp_path_factory, **options):
    """The body of a `job` fixture."""
    with Ranks.for_backend(size, backend, **options) as ranks:
        ranks.run(join, backend, tmp_path_factory.mktemp("job"))
        yield ranks
        ranks.run(dist.destroy_process_group)
        assert ranks.exit_statuses() == [0] * size

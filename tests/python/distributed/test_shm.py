"""`shm` as a replacement for Gloo."""

import gc
import importlib.metadata
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from distributed.ranks import Ranks, join, joined, on_every_rank
from support import run_plain


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(3, "shm", tmp_path_factory)


@on_every_rank
def test_tags_and_any_source(rank, size):
    tensor = torch.zeros(2)
    if rank > 0:
        works = [dist.isend(torch.full((2,), 10.0 * rank + tag), 0, tag=tag) for tag in (1, 2)]
        assert all(work.wait() for work in works)
    for tag in (2, 2, 1, 1) if rank == 0 else ():
        assert 10 * dist.recv(tensor, tag=tag) + tag == tensor[0]


@on_every_rank
def test_a_view_changes_only_its_own_elements(rank, size):
    matrix = torch.ones(2, 2, requires_grad=True)
    dist.all_reduce(matrix[:, 1], async_op=True).wait()
    assert matrix.tolist() == [[1, size]] * 2
    values = torch.tensor([1 + 1j * rank])
    dist.all_reduce(values)
    assert values.tolist() == [3 + 3j]


@on_every_rank
def test_waiting_with_a_timeout_leaves_the_collective_running(rank, size):
    gate = dist.new_group(backend="gloo")
    if rank == 0:
        work = dist.barrier(async_op=True)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=10))
    dist.barrier(gate)
    work.wait() if rank == 0 else dist.barrier()


@on_every_rank
def test_a_waiting_rank_sleeps(rank, size):
    dist.barrier()
    before = time.process_time()
    time.sleep(1 if rank == 0 else 0)
    dist.barrier()
    assert time.process_time() - before < 0.1


@on_every_rank
def test_a_forked_child_can_neither_use_nor_end_the_group(rank, size):
    group = dist.new_group()
    dist.barrier(group, async_op=True).wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            with pytest.raises(RuntimeError, match="forked child"):
                dist.barrier(group)
            dist.destroy_process_group(group)
            del group
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    time.sleep(0.3 if rank == 0 else 0)
    dist.barrier(group)


@on_every_rank
def test_ddp_with_sparse_gradients_agrees_with_gloo(rank, size):
    gradients = []
    for group in (None, dist.new_group(backend="gloo")):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(10, 4, sparse=True), torch.nn.Linear(4, 1))
        ddp = DistributedDataParallel(model, process_group=group)
        ddp(torch.arange(rank, 2 * rank + 1)).square().sum().backward()
        gradients.append([parameter.grad.to_dense() for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("backend", ["shm", "SHM", "cpu:shm"])
def test_importing_changes_nothing_until_shm_is_used(backend):
    code = f"""
        import torch, torch.distributed as dist
        state = lambda: (dict(vars(dist)), dict(vars(dist.distributed_c10d)), set(dist.Backend._plugins))
        before = state()
        import anypu
        assert dist.is_backend_available("shm") and state() == before
        for name, expected in [("cpu:gloo", "gloo"), ({backend!r}, "custom"), ("cpu:gloo", "gloo")]:
            dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
            assert dist.group.WORLD.name() == expected, dist.group.WORLD.name()
            dist.barrier()
            dist.destroy_process_group()
    """
    run_plain(code, GLOO_SOCKET_IFNAME="lo")


def describe_default_group():
    return dist.group.WORLD.name(), dist.get_default_backend_for_device("cpu"), hasattr(torch, "npu")


@pytest.mark.parametrize("backend", [None, "cpu:gloo"])
@pytest.mark.host_only("beside a GPU, PyTorch's default is NCCL")
def test_registering_changes_no_default(backend, tmp_path):
    with Ranks(1) as ranks:
        ranks.run(join, backend, tmp_path)
        assert ranks.run(describe_default_group) == [("gloo", "gloo", False)]


def test_the_entry_point_registers_the_name():
    (entry,) = importlib.metadata.entry_points(group="torch.distributed.backends", name="shm")
    entry.load()()
    assert dist.is_backend_available("shm")

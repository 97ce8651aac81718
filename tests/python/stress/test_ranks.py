"""Many ranks on few cores, and two ranks for a long time."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from distributed import ranks as harness
from distributed.ranks import Ranks, join
from distributed.test_training import assert_trained, make_mlp, train
from stress.usage import SCALE, usage

SOAK_SECONDS = 12 * SCALE


def train_with_the_others():
    rank, size = dist.get_rank(), dist.get_world_size()
    model = make_mlp().npu()
    train(nn.parallel.DistributedDataParallel(model), "npu", slice(rank, None, size))
    assert_trained(model)
    sent = torch.arange(size, device="npu").repeat_interleave(20000) * size + rank
    for _ in range(3 * min(SCALE, 20)):
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
    assert received.view(size, -1).unique(dim=1).flatten().tolist() == [
        rank * size + peer for peer in range(size)
    ]


def test_sixteen_ranks_train_as_one_process_does(tmp_path):
    with Ranks(16, npu={}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        ranks.run(train_with_the_others)
        ranks.run(dist.destroy_process_group)
        assert ranks.exit_statuses() == [0] * 16


def soak(seconds):
    """Returns the process's usage after each round. A round is some of everything that holds a resource."""
    pick, peer = random.Random(0), 1 - dist.get_rank()
    layers = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.LayerNorm(64), nn.Linear(64, 32)).npu()
    model, optimizer = nn.parallel.DistributedDataParallel(layers), torch.optim.AdamW(layers.parameters())
    samples, end = [], time.monotonic() + seconds
    while True:
        group, side = dist.new_group(), torch.npu.Stream()
        for _ in range(10):
            with side:
                batch = torch.randn(pick.randrange(1, 40), 32).pin_memory().npu(non_blocking=True)
            torch.npu.current_stream().wait_stream(side)
            batch.record_stream(torch.npu.current_stream())
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), group=group, async_op=True).wait()
        transfers = [dist.isend(batch, peer, group), dist.irecv(torch.empty_like(batch), peer, group)]
        assert all(transfer.wait() for transfer in transfers) and loss.isfinite()
        dist.destroy_process_group(group)
        del group, transfers
        dist.all_reduce(
            over := torch.tensor(float(time.monotonic() > end and len(samples) > 80), device="npu")
        )
        if over.item():
            return samples
        samples.append(usage())


@pytest.mark.timeout(SOAK_SECONDS + 300)
def test_a_long_run_keeps_memory_threads_and_descriptors_flat(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", SOAK_SECONDS + 240)
    with Ranks(2, npu={}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        results = ranks.run(soak, SOAK_SECONDS)
    for samples in results:
        # By then every stream of the pool has had its turn, and so has its thread and its segment.
        settled, last = torch.tensor(samples[66:74]).amax(0), torch.tensor(samples[-8:]).amin(0)
        print(f"{len(samples)} rounds: from {settled.tolist()} to {last.tolist()}")
        assert (last - settled).le(torch.tensor([16, 0, 0, 16])).all()

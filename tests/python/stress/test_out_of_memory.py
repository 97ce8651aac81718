import random

import pytest
import torch
from torch import nn

from distributed.ranks import Ranks
from stress.usage import SCALE, usage


def exhaust_and_recover(rounds):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)).npu()
    batch, side, pick = torch.randn(64, 256).npu(), torch.npu.Stream(), random.Random(0)

    def loss_of(inputs):
        loss = model(inputs).square().mean()
        loss.backward()
        model.zero_grad()
        return loss.item()

    def hoard(make):
        kept = []
        while True:
            kept.append(make())

    def on_the_side_stream():
        with side:
            hoard(lambda: torch.ones(pick.randrange(1, 2**20), device="npu"))

    def in_a_capture():
        with torch.npu.graph(torch.npu.NPUGraph()):
            hoard(lambda: batch.repeat(64, 1))

    ways = [
        lambda: hoard(lambda: batch.repeat(pick.randrange(8, 200), 1) + 1),
        lambda: [loss_of(batch.repeat(2**power, 1)) for power in range(5, 20)],
        lambda: torch.cat([batch] * 2000, out=torch.empty(0, device="npu")),
        lambda: torch.ones(1, device="npu").resize_(2**30),
        lambda: torch.ones(1, device="npu").expand(2**24).nonzero(),
        lambda: torch.empty(2**25).npu(),
        on_the_side_stream,
        in_a_capture,
    ]
    expected, allocated, samples = loss_of(batch), torch.npu.memory_allocated(), []
    for _ in range(rounds):
        for way in pick.sample(ways, len(ways)):
            with pytest.raises(torch.OutOfMemoryError):
                way()
            assert torch.npu.memory_allocated() == allocated and loss_of(batch) == expected
        torch.npu.empty_cache()
        samples.append(usage())
    return samples


def test_running_out_of_memory_again_and_again_leaves_nothing_behind():
    with Ranks(1, npu={"memory": "64MiB"}) as ranks:
        [samples] = ranks.run(exhaust_and_recover, 8 * SCALE)
    early, late = samples[2:4], samples[-3:]
    assert min(sample.mebibytes for sample in late) < max(sample.mebibytes for sample in early) + 20
    assert late[-1].descriptors == early[0].descriptors

import random
from concurrent.futures import ThreadPoolExecutor

import torch

from distributed.ranks import Ranks
from stress.usage import SCALE

THREADS = 8


def hammer_shared_streams():
    streams = [torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream(priority=-1)]
    counters = [[torch.zeros(size, device="npu") for size in (3, 20000)] for _ in streams]
    torch.npu.synchronize()
    before = torch.npu.memory_allocated()

    def hammer(seed):
        pick, added = random.Random(seed), [0] * len(streams)
        for _ in range(300 * SCALE):
            index, size, value = (
                pick.randrange(3),
                pick.choice([1, 7, 5000, pick.randrange(1, 300000)]),
                pick.randrange(99),
            )
            stream, other = streams[index], pick.choice(streams)
            with torch.npu.stream(stream):
                for counter in counters[index]:
                    counter.add_(1)
                added[index] += 1
                x = torch.full((size,), float(value), device="npu", requires_grad=True)
                (gradient,) = (
                    torch.autograd.grad((x * x).sum(), x) if pick.random() < 0.3 else (x.detach() * 2,)
                )
                other.wait_event(stream.record_event())
            with torch.npu.stream(other):
                gradient.record_stream(other)
                result = (gradient + 1).to("cpu", non_blocking=True)
            del x, gradient
            pick.choices([other.synchronize, torch.npu.synchronize, torch.npu.empty_cache], [20, 2, 1])[0]()
            other.synchronize()
            assert result.eq(2 * value + 1).all()
        return added

    with ThreadPoolExecutor(THREADS) as pool:
        totals = torch.tensor(list(pool.map(hammer, range(THREADS)))).sum(0)
    torch.npu.synchronize()
    assert [[counter.unique().item() for counter in pair] for pair in counters] == [
        [n, n] for n in totals.tolist()
    ]
    assert torch.npu.memory_allocated() == before


def test_eight_threads_on_shared_streams_lose_nothing():
    # In a process of its own, where no other test's tensors come and go.
    with Ranks(1, npu={}) as ranks:
        ranks.run(hammer_shared_streams)

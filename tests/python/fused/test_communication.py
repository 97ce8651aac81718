"""Operators that are collectives, on two ranks of the default chip."""

import pytest
import torch
import torch.distributed as dist

from distributed.ranks import joined, on_every_rank
from fused.checking import assert_near, on_npu


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(2, "cpu:gloo,npu:hccl", tmp_path_factory)


def name_of(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def all_reduced(x1, x2, group=None, **options):
    return torch.ops.npu.npu_mm_all_reduce_base(x1, x2, name_of(group or dist.group.WORLD), **options)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


@on_every_rank
def test_the_sum_over_ranks_counts_each_bias(rank, size):
    torch.manual_seed(0)
    for dtype, rows in ((torch.float16, (5,)), (torch.bfloat16, (2, 70)), (torch.float16, (0,))):
        shapes = (*rows, 33), (9, 33), (9,), (*rows, 9)
        x1, x2, bias, x3 = everyones = [torch.randn(size, *shape, dtype=dtype) for shape in shapes]
        mine = on_npu([x[rank] for x in everyones])
        result = all_reduced(mine[0], mine[1].T, bias=mine[2], x3=mine[3])
        assert result.dtype == dtype
        parts = (x1[r].double() @ x2[r].double().T + bias[r].double() + x3[r].double() for r in range(size))
        assert_near(result, sum(parts))


@on_every_rank
def test_it_keeps_its_place_among_collectives_and_never_holds_the_host(rank, size):
    before, after, x = ones(3), ones(5), ones(2, 2)
    torch.npu.synchronize()
    if rank == 1:
        dist.barrier()  # On Gloo, so rank 1 calls only once rank 0 has made all its calls.
    first = dist.all_reduce(before, async_op=True)
    with torch.npu.stream(torch.npu.Stream()):
        product = all_reduced(x, x)
    last = dist.all_reduce(after, async_op=True)
    if rank == 0:
        assert not last.is_completed()
        dist.barrier()
    first.wait(), last.wait()
    torch.npu.synchronize()
    assert (before.tolist(), product.tolist(), after.tolist()) == ([2] * 3, [[4, 4]] * 2, [2] * 5)


@on_every_rank
def test_a_replay_sums_again(rank, size):
    x, graph = ones(2, 2), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        product = all_reduced(x, x)
    for value in (1, 3):
        x.fill_(value + rank)
        graph.replay()
        assert product[0, 0].item() == 2 * value**2 + 2 * (value + 1) ** 2


@on_every_rank
def test_mistakes(rank, size):
    with pytest.raises(RuntimeError, match="no group has the communicator 'other'"):
        torch.ops.npu.npu_mm_all_reduce_base(ones(2, 2), ones(2, 2), "other")
    with pytest.raises(RuntimeError, match="2 or 3 dimensions"):
        all_reduced(ones(1, 1, 2, 2), ones(2, 2))
    # Ranks that disagree fail together, and only in that group.
    group = dist.new_group(backend="hccl")
    all_reduced(ones(2 + rank, 2), ones(2, 2), group)
    with pytest.raises(RuntimeError, match=r"(?s)npu_mm_all_reduce_base.*rank"):
        torch.npu.synchronize()
    assert all_reduced(ones(1, 1), ones(1, 1)).item() == 2


@on_every_rank
def test_a_name_ends_with_its_group(rank, size):
    group = dist.new_group(backend="hccl")
    name = name_of(group)
    assert all_reduced(ones(1, 1), ones(1, 1), group).item() == 2
    dist.destroy_process_group(group)
    del group
    with pytest.raises(RuntimeError, match="no group has the communicator"):
        torch.ops.npu.npu_mm_all_reduce_base(ones(1, 1), ones(1, 1), name)
